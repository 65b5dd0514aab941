"""A transformers tokenizer that encodes long inputs on the GPU. Only the modules below this one import transformers."""

from typing import Any, TypeVar

from kernelproof._utils.arrays import Device

AnyTokenizer = TypeVar("AnyTokenizer")


def accelerate(tokenizer: AnyTokenizer, device: Device = None) -> AnyTokenizer:
    """Copy a transformers tokenizer into one that encodes long inputs on the GPU.

    The copy is an instance of the tokenizer's class and gives exactly its results, so tensors are on the host. Short
    texts, and whatever else the GPU cannot do exactly, are left to the class's own code.

    Parameters
    ----------
    tokenizer : transformers.PreTrainedTokenizerBase
        It is not changed. One that is already accelerated is returned, with its GPU tables brought up to date.
    device : str, int or torch.device, optional
        The GPU that encodes. By default the current one, if there is one.

    Returns
    -------
    transformers.PreTrainedTokenizerBase
        Its `acceleration` has the `device` in use, or else the `reason` why there is none, and counts the `gpu_calls`.

    Examples
    --------
    >>> from kernelproof import accelerate
    >>> from transformers import AutoTokenizer
    >>> tok = accelerate(AutoTokenizer.from_pretrained("openai-community/gpt2"))
    >>> tok("Hello world").input_ids
    [15496, 995]
    """
    from kernelproof.bpe.accelerated import classes

    return classes.accelerated(tokenizer, device)


def restore(original_class: type, device: str | None) -> Any:
    """An accelerated tokenizer without its state. Pickles name this function, so it can neither move nor change."""
    from kernelproof.bpe.accelerated import classes

    return classes.blank(original_class, device)
