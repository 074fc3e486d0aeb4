"""What one set computes, as a graph of ATen operators.

`record` runs the user's code on one set, and keeps its torch calls (a `tape`) and the operators
behind them (a `graph`, made by the `tracer`). `check` runs the code against the tape with no
arithmetic, and `cache` finds or makes the record for a call.
"""
