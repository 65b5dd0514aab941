"""Turn text, JSON, CSV and Parquet files into shards of ids."""

import argparse

from kernelproof.readers.formats import DEFAULT_FIELD, FORMATS


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="Parquet, or text, JSON Lines, JSON, CSV or TSV, compressed or not")
    add("--out", required=True, metavar="DIR", help="where the shards go; a run that stopped there is resumed")
    add(
        "--tokenizer",
        default="openai-community/gpt2",
        metavar="NAME",
        help="a hub name, a folder, a vocabulary's file or one of tiktoken's encodings; default: %(default)s",
    )
    add("--field", help=f"the field or column with the text; default: {DEFAULT_FIELD}")
    add("--format", choices=FORMATS, help="default: by each file's name")
    add("--encoding", help="of files without a byte-order mark, such as cp1252; default: UTF-8")
    add("--append-eot", action="store_true", help="end each document with the end-of-text token")
    add("--allow-special", action="store_true", help="read special tokens in the text as tokens, and not as text")
    add("--skip-broken", action="store_true", help="list broken records in skipped.jsonl and go on")
    add("--shard-bytes", type=int, default=256 << 20, metavar="N", help="text to a shard, roughly; default: 256 MiB")
    add("--threads", type=int, metavar="N", help="that read and write; default: 8 with a GPU, else 1")
    add("--device", help="cpu or cuda:N; default: the GPU if there is one, and under torchrun the rank's own")
    add("--quiet", action="store_true", help="show no progress or summary")


def main(options: argparse.Namespace) -> int:
    from kernelproof.bpe.corpus import command

    return command.run(options)
