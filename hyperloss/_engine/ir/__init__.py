"""One set's graph as a few kinds of `expressions`, which depend on no processor.

`translation` turns ATen operators into expressions, by the table in `operators`. `rewriting` and
`sparsity` then replace some of them by cheaper ones.
"""
