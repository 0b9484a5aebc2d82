"""The compiler passes. Import them as `zerograph.passes`.

A pass is a function from an FX graph and a `Context` to an FX graph. Passes never communicate,
and depend on nothing that may differ between ranks, such as the sizes of activations.
"""
