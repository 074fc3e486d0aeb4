"""A CPU kernel for the commonest target: a chain of dense layers.

It runs forward, loss and backward for one set on a block of samples at a time, so that activations
never leave the cache. `chain` recognises such a job, `kernel` calls `native/dense.cpp` on it, and
`route` makes the job's result from that.
"""
