"""The compiler passes. Import them as `zerograph.passes`.

Some rewrite a captured graph. Those on a step are functions from an FX graph and a `Context` to an
FX graph. They never communicate, and depend on nothing that may differ between ranks, such as the
sizes of activations.
"""
