"""The nested containers that `torch.func` takes apart."""

from torch.utils import _pytree


def treat_as_dict(cls: type) -> None:
    """Let `torch.func` take this subclass of dict apart. It is put together as a plain dict."""
    node = _pytree.SUPPORTED_NODES[dict]
    _pytree.register_pytree_node(
        cls, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
    )
