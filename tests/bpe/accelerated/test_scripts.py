"""What an ordinary script does with a tokenizer, with tiny random models."""

import functools
import json

import pytest
import torch
import transformers
from forced_acceleration import force
from samples import MANUAL
from small_tokenizers import described

from kernelproof import accelerate

TEXTS = [MANUAL[start:][: 40 + start % 7] for start in range(0, 800, 100)]


def tiny_model(tokenizer):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer), n_positions=128, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def test_the_collator_for_sequence_to_sequence(monkeypatch):
    force(monkeypatch, "reference")
    ours = accelerate(transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base"))
    batch = transformers.DataCollatorForSeq2Seq(ours)([ours(text, text_target=text) for text in ("Hi", "Hello world")])
    assert batch["labels"].tolist() == [[0, 30086, 2, -100], [0, 31414, 232, 2]] and ours.acceleration.gpu_calls == 4


@pytest.mark.parametrize("name", ["DataCollatorWithPadding", "DataCollatorForLanguageModeling"])
def test_other_collators(both, name):
    found = []
    for tokenizer in both("RoBERTa"):
        torch.manual_seed(0)
        found.append(described(getattr(transformers, name)(tokenizer)([tokenizer(text) for text in TEXTS])))
    assert found[0] == found[1] and tokenizer.acceleration.gpu_calls == len(TEXTS)


def test_generate_with_stop_strings_and_a_pipeline(both):
    theirs, ours = both("GPT-2")
    model, options = tiny_model(theirs), {"max_new_tokens": 6, "do_sample": False}
    prompt = theirs(TEXTS[0], return_tensors="pt")
    free = model.generate(**prompt, **options)
    stop = theirs.decode(free[0, prompt.input_ids.shape[1]])
    found = []
    for tokenizer in (theirs, ours):
        stopped = model.generate(
            **tokenizer(TEXTS[0], return_tensors="pt"), stop_strings=stop, tokenizer=tokenizer, **options
        )
        pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        chat = [{"role": "user", "content": TEXTS[1]}]
        found.append((stopped.tolist(), pipeline(TEXTS[:2], **options), pipeline(chat, **options)))
    assert found[0] == found[1] and stopped.numel() < free.numel() and ours.acceleration.gpu_calls >= 4


def test_trainer_with_checkpoints(both, tmp_path):
    pytest.importorskip("accelerate")
    found = []
    for name, tokenizer in zip(("theirs", "ours"), both("GPT-2"), strict=True):
        arguments = transformers.TrainingArguments(
            tmp_path / name, max_steps=2, save_steps=1, per_device_train_batch_size=4, use_cpu=True, disable_tqdm=True
        )
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        rows = [tokenizer(text) for text in TEXTS]
        trainer = transformers.Trainer(tiny_model(tokenizer), arguments, collator, rows, processing_class=tokenizer)
        loss = trainer.train().training_loss
        found.append((loss, {file.name: file.read_bytes() for file in tmp_path.glob(f"{name}/checkpoint-2/tok*")}))
    assert found[0] == found[1] and tokenizer.acceleration.gpu_calls == len(TEXTS)
    assert json.loads(found[1][1]["tokenizer_config.json"])["tokenizer_class"] == "GPT2Tokenizer"


def encode_column(tokenizer, rows):
    return tokenizer(rows["text"], truncation=True, max_length=16)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_datasets_map_with_workers_and_a_stable_fingerprint(both):
    datasets = pytest.importorskip("datasets")
    theirs, ours = both("RoBERTa")
    data, wanted = datasets.Dataset.from_dict({"text": TEXTS}), encode_column(theirs, {"text": TEXTS}).input_ids
    encode = functools.partial(encode_column, ours)
    first, second = (data.map(encode, batched=True) for _ in range(2))
    assert first["input_ids"][:] == data.map(encode, batched=True, num_proc=2)["input_ids"][:] == wanted
    assert ours.acceleration.gpu_calls >= 2 and first._fingerprint == second._fingerprint

    fingerprint = datasets.fingerprint.Hasher.hash
    before = fingerprint(ours)
    assert before == fingerprint(both("RoBERTa")[1])
    ours.add_tokens(["aspirin"])
    assert fingerprint(ours) != before


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_data_loader_with_forked_workers(both):
    found = []
    for tokenizer in both("RoBERTa"):
        tokenizer(TEXTS)
        collate = functools.partial(tokenizer, padding=True, return_tensors="pt")
        loader = torch.utils.data.DataLoader(
            TEXTS, 4, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
        )
        found.append([(described(list(batch.items())), batch.word_ids(1)) for batch in loader])
    assert found[0] == found[1]
