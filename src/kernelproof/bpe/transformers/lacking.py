"""What transformers' tokenizers have and `Tokenizer` does not. Listed here, since transformers is slow to import."""

from collections.abc import Mapping

_NAMES = """SPECIAL_TOKENS_ATTRIBUTES add_bos_token add_eos_token add_prefix_space add_special_tokens add_tokens
added_tokens_decoder added_tokens_encoder all_special_ids all_special_tokens apply_chat_template backend
backend_tokenizer can_save_slow_tokenizer chat_template clean_up_tokenization clean_up_tokenization_spaces
clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output convert_added_tokens convert_to_native_format
convert_tokens_to_string decoder deprecation_warnings encode_message_with_chat_template extra_special_tokens
extra_special_tokens_ids files_loaded get_added_vocab get_chat_template get_response_parser get_special_tokens_mask
get_vocab init_inputs init_kwargs is_fast max_len_sentences_pair max_len_single_sentence model name_or_path
num_special_tokens_to_add pad pad_token_type_id parse_response pretrained_vocab_files_map push_to_hub
register_for_auto_class response_template save_chat_templates save_pretrained save_vocabulary set_truncation_and_padding
slow_tokenizer_class special_tokens_map tokenize train_new_from_iterator update_post_processor verbose vocab vocab_file
vocab_files_names vocab_size"""
NAMES = frozenset(_NAMES.split())
ARGUMENTS = (
    "is_split_into_words",
    "return_overflowing_tokens",
    "stride",
    "text_pair_target",
    "text_target",
    "tokenizer_kwargs",
)


def advice(name: str) -> str:
    return f"Tokenizer has no {name!r}: for all that transformers has, use kernelproof.accelerate(tokenizer)"


def refuse_arguments(arguments: Mapping[str, object]) -> None:
    """Those of transformers' call pass if they ask for nothing, as `stride=0` does."""
    for name, value in arguments.items():
        if name not in ARGUMENTS:
            raise TypeError(f"the call got an unexpected keyword argument {name!r}")
        if not (value is None or (isinstance(value, int) and not value)):
            raise TypeError(advice(name))
