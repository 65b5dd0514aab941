"""The attributes that users of transformers read and set, such as `tok.pad_token = tok.eos_token`."""

from collections.abc import Mapping
from typing import Any

from kernelproof.bpe.conventions import Conventions
from kernelproof.bpe.decoding import Decoder


class _Setting:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, settings: "Settings | None", owner: type) -> Any:
        return self if settings is None else getattr(settings.conventions, self.name)

    def __set__(self, settings: "Settings", value: Any) -> None:
        setattr(settings.conventions, self.name, value)


class _Token(_Setting):
    def __set__(self, settings: "Settings", token: str | None) -> None:
        if token is not None:
            settings.encode_single_token(token)  # refuses one that the model has no row for
        super().__set__(settings, token)


class _TokenId:
    def __set_name__(self, owner: type, name: str) -> None:
        self.role = name.removesuffix("_id")

    def __get__(self, settings: "Settings | None", owner: type) -> Any:
        if settings is None:
            return self
        token = getattr(settings, self.role)
        return None if token is None else settings.encode_single_token(token)

    def __set__(self, settings: "Settings", id_: int | None) -> None:
        try:
            setattr(settings, self.role, None if id_ is None else settings.decode([id_], "strict"))
        except UnicodeDecodeError:
            raise ValueError(f"{self.role}_id cannot be {id_}, which is only part of a character") from None


class Settings(Decoder):
    conventions: Conventions

    bos_token, bos_token_id = _Token(), _TokenId()
    eos_token, eos_token_id = _Token(), _TokenId()
    pad_token, pad_token_id = _Token(), _TokenId()
    unk_token, unk_token_id = _Token(), _TokenId()
    cls_token, cls_token_id = _Token(), _TokenId()
    sep_token, sep_token_id = _Token(), _TokenId()
    mask_token, mask_token_id = _Token(), _TokenId()
    model_max_length = _Setting()
    model_input_names = _Setting()
    padding_side = _Setting()
    truncation_side = _Setting()
    split_special_tokens = _Setting()

    def _configure(self, settings: Mapping[str, Any]) -> None:
        known = [name for name, value in vars(Settings).items() if isinstance(value, _Setting | _TokenId)]
        for name, value in settings.items():
            if name not in known:
                raise TypeError(f"{name} is not a setting of this tokenizer; it has {', '.join(known)}")
            setattr(self, name, value)
