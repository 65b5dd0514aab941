"""The attributes that users of transformers read and set, such as `tok.pad_token = tok.eos_token`."""

from collections.abc import Iterable
from typing import Any

from kernelproof.bpe.conventions import checked
from kernelproof.bpe.decoding import Decoder, UnknownTokenError
from kernelproof.bpe.transformers import lacking
from kernelproof.bpe.transformers.padding import count


class _Setting:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, settings: "Settings | None", owner: type) -> Any:
        return self if settings is None else getattr(settings.conventions, self.name)

    def __set__(self, settings: "Settings", value: Any) -> None:
        setattr(settings.conventions, self.name, checked(self.name, value))


class _Token(_Setting):
    def __set__(self, settings: "Settings", token: str | None) -> None:
        if checked(self.name, token) is not None:
            try:
                settings._id_of_role(str(token))  # refuses one that the model has no row for
            except UnknownTokenError as error:
                raise UnknownTokenError(f"{self.name} {error}") from None
        super().__set__(settings, token)


class _TokenId:
    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.role = name, name.removesuffix("_id")

    def __get__(self, settings: "Settings | None", owner: type) -> Any:
        if settings is None:
            return self
        token = getattr(settings, self.role)
        return None if token is None else settings._id_of_role(token)

    def __set__(self, settings: "Settings", id_: int | None) -> None:
        try:
            token = None if id_ is None else settings._role_of_id(count(self.name, id_, 0))
        except UnicodeDecodeError:
            raise ValueError(f"{self.name} cannot be {id_}, which is only part of a character") from None
        except UnknownTokenError:
            raise UnknownTokenError(f"{self.name} cannot be {id_}, which is not a token of this vocabulary") from None
        setattr(settings, self.role, token)


class Settings(Decoder):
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

    def _id_of_role(self, token: str) -> Any:
        """A role holds its token's text, or its name if the two differ by ▁ or byte fallback."""
        return self.convert_tokens_to_ids(token) if self.vocabulary.metaspace else self.encode_single_token(token)

    def _role_of_id(self, id_: int) -> Any:
        return self.convert_ids_to_tokens(id_) if self.vocabulary.metaspace else self.decode_bytes([id_]).decode()


NAMES = [name for name, value in vars(Settings).items() if isinstance(value, _Setting | _TokenId)]


def refuse_unknown(names: Iterable[str], error: type[Exception]) -> None:
    for name in names:
        if name not in NAMES:
            hint = f". {lacking.advice(name)}" if name in lacking.NAMES else ""
            raise error(f"{name} is not a setting of this tokenizer; it has {', '.join(NAMES)}{hint}")
