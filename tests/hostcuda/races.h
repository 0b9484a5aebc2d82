// Finds the accesses that would race on a GPU.
//
// Every operation runs at once, on the thread that launches it. Each stream and the host have a
// vector clock, which says how much of each stream's work they have waited for. Two accesses to the
// same bytes race if one is a write and the clock of the later does not cover the earlier.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace hostcuda {

using StreamId = int64_t;
using Clock = std::map<StreamId, int64_t>;

// As a float of any width, these bytes are NaN.
constexpr int POISON = 0xFF;

class RaceDetector {
 public:
  void allocate(const void* base, StreamId stream) {
    std::lock_guard lock(mutex_);
    blocks_[base] = {stream};
  }

  // The caching allocator may give a block to the next operation on the stream that allocated it.
  void release(const void* base) {
    std::lock_guard lock(mutex_);
    const Block& block = blocks_[base];
    for (const Access& earlier : block.accesses) {
      if (!block.recorded.count(earlier.stream) && !is_ordered(earlier, block.stream)) {
        report("a release for reuse", block.stream, earlier);
      }
    }
    blocks_.erase(base);
  }

  void record_stream(const void* base, StreamId stream) {
    std::lock_guard lock(mutex_);
    if (auto found = blocks_.find(base); found != blocks_.end()) {
      found->second.recorded.insert(stream);
    }
  }

  void access(const void* base, size_t begin, size_t end, bool writes, StreamId stream,
              const std::string& op) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(base);
    if (found == blocks_.end()) return;
    auto& accesses = found->second.accesses;
    for (const Access& earlier : accesses) {
      bool conflicts = earlier.begin < end && begin < earlier.end && (writes || earlier.writes);
      if (conflicts && !is_ordered(earlier, stream)) report(op, stream, earlier);
    }
    std::erase_if(accesses, [&](const Access& earlier) {
      bool covered = begin <= earlier.begin && earlier.end <= end;
      return covered && (writes || (!earlier.writes && earlier.stream == stream));
    });
    accesses.push_back({begin, end, writes, stream, ++clock_of(stream)[stream], op});
  }

  // The host's own accesses are invisible. So an asynchronous copy to pinned memory shows poison
  // until the host has waited for it, and the source of one from there must not change until then.
  void start_host_copy(char* pinned, size_t nbytes, bool to_host, StreamId stream) {
    std::lock_guard lock(mutex_);
    Access access{0, nbytes, to_host, stream, clock_of(stream)[stream], "an asynchronous copy"};
    host_copies_.push_back({pinned, std::string(pinned, nbytes), access});
    if (to_host) std::memset(pinned, POISON, nbytes);
  }

  // A stream is about to use pinned bytes, which earlier copies may still be using.
  void reach_host(const char* pinned, size_t nbytes, bool writes, StreamId stream) {
    std::lock_guard lock(mutex_);
    finish_host_copies([&](const HostCopy& copy) {
      bool conflicts = copy.overlaps(pinned, nbytes) && (writes || copy.access.writes);
      if (conflicts && !is_ordered(copy.access, stream)) report("a copy", stream, copy.access);
      return conflicts;
    });
  }

  // torch's pinned allocator waits for a block's copies before it reuses the block.
  void release_pinned(const char* pinned, size_t nbytes) {
    std::lock_guard lock(mutex_);
    finish_host_copies([&](const HostCopy& copy) { return copy.overlaps(pinned, nbytes); });
  }

  Clock record_event(StreamId stream) {
    std::lock_guard lock(mutex_);
    return clock_of(stream);
  }

  void stream_waits(StreamId stream, const Clock& event) {
    std::lock_guard lock(mutex_);
    merge(clocks_[stream], event);
  }

  void host_waits(const Clock& event) {
    std::lock_guard lock(mutex_);
    merge(host_, event);
    finish_host_copies([&](const HostCopy& copy) {
      return copy.access.time <= host_[copy.access.stream];
    });
  }

  // An event behind all work of all streams.
  Clock record_device() {
    std::lock_guard lock(mutex_);
    Clock all;
    for (const auto& [stream, clock] : clocks_) merge(all, clock);
    return all;
  }

  // The races since the last call, one on each line.
  std::string take_reports() {
    std::lock_guard lock(mutex_);
    return std::exchange(reports_, "");
  }

 private:
  struct Access {
    size_t begin, end;
    bool writes;
    StreamId stream;
    int64_t time;
    std::string op;
  };

  struct Block {
    StreamId stream;
    std::vector<Access> accesses;
    std::set<StreamId> recorded;
  };

  struct HostCopy {
    char* pinned;
    std::string bytes;
    Access access;

    bool overlaps(const char* begin, size_t nbytes) const {
      return pinned < begin + nbytes && begin < pinned + bytes.size();
    }
  };

  static void merge(Clock& into, const Clock& other) {
    for (const auto& [stream, time] : other) into[stream] = std::max(into[stream], time);
  }

  // What the host has waited for precedes all that it launches afterwards.
  Clock& clock_of(StreamId stream) {
    merge(clocks_[stream], host_);
    return clocks_[stream];
  }

  bool is_ordered(const Access& earlier, StreamId stream) {
    return earlier.stream == stream || earlier.time <= clock_of(stream)[earlier.stream];
  }

  template <class Predicate>
  void finish_host_copies(Predicate is_done) {
    std::erase_if(host_copies_, [&](const HostCopy& copy) {
      if (!is_done(copy)) return false;
      if (copy.access.writes) {
        std::memcpy(copy.pinned, copy.bytes.data(), copy.bytes.size());
      } else if (copy.bytes != std::string_view(copy.pinned, copy.bytes.size())) {
        reports_ += "the host changed pinned memory while a copy was reading it\n";
      }
      return true;
    });
  }

  void report(const std::string& op, StreamId stream, const Access& earlier) {
    reports_ += op + " on stream " + std::to_string(stream) + " does not wait for the " +
                (earlier.writes ? "write of " : "read of ") + earlier.op + " on stream " +
                std::to_string(earlier.stream) + "\n";
  }

  std::mutex mutex_;
  std::map<const void*, Block> blocks_;
  std::map<StreamId, Clock> clocks_;
  Clock host_;
  std::vector<HostCopy> host_copies_;
  std::string reports_;
};

}  // namespace hostcuda
