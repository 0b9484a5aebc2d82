"""Which idle buffer a pool reuses and which it frees. The runtime and the cost model share it."""

from collections.abc import Sequence

# More idle buffers than this are left over from a burst, not part of a steady step.
_MOST_IDLE = 8


def choose_buffer(
    idle: Sequence[int], nbytes: int, room: int | None
) -> tuple[int | None, list[int]]:
    """Return the position of the buffer to reuse, if any, and the positions of those to free.

    Args:
        idle: The sizes of the idle buffers, in ascending order.
        nbytes: The size that is asked for.
        room: What a budget leaves of the pool's share beside the buffers in use.
    """
    # Under a budget, a small unit must not sit in the buffer that a large one will need.
    largest = 2 * nbytes if room is None else nbytes
    chosen = next((i for i, size in enumerate(idle) if nbytes <= size <= largest), None)
    others = [i for i in range(len(idle)) if i != chosen]
    others, freed = others[:_MOST_IDLE], others[_MOST_IDLE:]
    if room is not None:
        while others and nbytes + sum(idle[i] for i in others) > room:
            freed.append(others.pop())
    elif chosen is None:
        # The step has moved on to units of another size.
        freed += others
    return chosen, freed
