"""A CPU kernel for the commonest target: a narrow chain of dense layers under a common loss.

It runs forward, loss and backward for one set on a block of samples at a time, so that activations
never leave the cache. `chain` recognises such a job, `build` compiles `dense.cpp`, and `kernel`
calls it.
"""
