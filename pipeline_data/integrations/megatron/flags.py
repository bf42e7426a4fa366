"""Megatron's own flags as a recipe."""

import json
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ... import _checks
from ...batch.transforms import FillInTheMiddle, checked_tokenizer
from ...errors import RecipeError
from ...formats import megatron
from ...formats.candidate import open_candidate
from ...formats.tokenizer import load_tokenizer
from ...storage.cached import CachedStores
from ...storage.paths import absolute
from ...storage.waiting import in_parallel
from ...tokens.recipe import Phase, Recipe
from ...tokens.source import Source

Blend = dict[str, float | None]  # the weight of each prefix

_NOT_TOKEN_FILES = "Write token files with `python -m pipeline_data tokenize`, and use its recipe."
_UNSUPPORTED = {
    "sft": f"reads JSON Lines. {_NOT_TOKEN_FILES}",
    "use_varlen_dataset": f"reads records. {_NOT_TOKEN_FILES}",
    "mock_data": "has no files. Name some with --data-path.",
    "fim_split_sample": "is not supported. Make each file of a repository a document of its own.",
    "fim_no_prefix": "is not supported. Put such documents into a source without FillInTheMiddle.",
    "phase_transition_iterations": "changes the blend. Write a recipe with phases.",
}
_SUFFIXES = {"K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}


def recipe_from_args(
    args: Any, *, eot_token_id: int | None = None, tokenizer: Any = None
) -> Recipe:
    """The recipe that Megatron's blends, `--split`, lengths and batch sizes describe.

    It trains on the tokens that Megatron would, in an order of its own. For `--split` it reads the
    end of each index.

    Args:
        args: What Megatron has parsed, as `get_args()` returns it.
        eot_token_id: For `--eod-mask-loss`. By default that of Megatron's tokenizer.
        tokenizer: For `--fim-data`, as `FillInTheMiddle` takes it. By default `--tokenizer-model`,
            if that is Hugging Face's.
    """
    given = {name: value for name, value in vars(args).items() if value not in (None, False)}
    for name in given.keys() & _UNSUPPORTED.keys():
        raise RecipeError(f"--{name.replace('_', '-')} {_UNSUPPORTED[name]}")
    sources = _sources(given)
    if "fim_data" in given:
        transform, eod = _fill_in_the_middle(args, tokenizer)
        sources = [replace(source, transforms=(transform,)) for source in sources]
        eot_token_id = eod if eot_token_id is None else eot_token_id
    if eot_token_id is None and "eod_mask_loss" in given:
        from megatron.training import get_tokenizer

        eot_token_id = get_tokenizer().eod
    sizes = batch_sizes(
        given.get("step_batch_size_schedule"), args.global_batch_size, args.seq_length
    )
    ramp = given.get("rampup_batch_size")
    return Recipe(
        sources,
        seq_len=args.seq_length,
        global_batch_size=sizes.pop(0),
        seed=args.seed,
        eot_token_id=eot_token_id,
        vocab_size=given.get("padded_vocab_size"),
        ignore_boundary_targets="eod_mask_loss" in given,
        phases=[Phase(step, global_batch_size=size) for step, size in sizes.items()],
        batch_size_ramp=ramp
        and dict(zip(("start", "increment", "samples"), map(int, ramp), strict=True)),
    )


def _fill_in_the_middle(args: Any, tokenizer: Any) -> tuple[FillInTheMiddle, int]:
    """And the id of `--fim-eod-token`, at which Megatron divides a row."""
    if tokenizer is None:
        if getattr(args, "tokenizer_type", None) != "HuggingFaceTokenizer":
            raise RecipeError(
                "--fim-data needs a tokenizer.json. Use --tokenizer-type HuggingFaceTokenizer, or "
                "call recipe_from_args(args, tokenizer=path) and give provider that recipe."
            )
        tokenizer = args.tokenizer_model
    tokenizer = checked_tokenizer(tokenizer)
    known, ids = load_tokenizer(tokenizer).ids, []
    for part in ("prefix", "middle", "suffix", "eod"):
        if (token := getattr(args, f"fim_{part}_token")) not in known:
            raise RecipeError(
                f"The tokenizer has no {token!r}. Name its own with --fim-{part}-token, or add "
                "that token to its tokenizer.json."
            )
        ids.append(known[token])
    rates = {"rate": args.fim_rate, "spm_rate": args.fim_spm_rate}
    return FillInTheMiddle(ids[0], ids[1], ids[2], tokenizer=tokenizer, **rates), ids[3]


def batch_sizes(schedule: str | None, global_batch_size: int, seq_len: int) -> dict[int, int]:
    """By its first step, each batch size of a `--step-batch-size-schedule` such as "0:8 2M:16"."""
    if not schedule:
        return {0: global_batch_size}
    entries = [entry.upper().split(":") for entry in schedule.replace(",", " ").split()]
    thresholds = sorted((_number(tokens) // seq_len, _number(size)) for tokens, size in entries)
    sizes, step, samples, size = {}, 0, 0, thresholds[0][1]
    for threshold, next_size in thresholds:
        num_steps = max(0, -(-(threshold - samples) // size))
        step, samples, size = step + num_steps, samples + num_steps * size, next_size
        sizes[step] = size
    return sizes


def _number(text: str) -> int:
    return int(float(text.rstrip("".join(_SUFFIXES))) * _SUFFIXES.get(text[-1], 1))


def _sources(given: dict[str, Any]) -> list[Source]:
    if "data_args_path" in given:
        given["data_path"] = _text(given["data_args_path"])
    if "per_split_data_args_path" in given:
        lists = json.loads(_text(given["per_split_data_args_path"]))
        given |= {f"{split}_data_path": lists[split] for split in ("train", "valid")}
    training = _blend(given.get("data_path") or given.get("train_data_path"))
    if not training:
        raise RecipeError("Megatron's flags name no data to train on. Give --data-path.")
    if "data_path" in given:
        share = _training_share(given.get("split", "969,30,1"))
        held_out = in_parallel(lambda prefix: _tokens_after(share, prefix), list(training))
        validation: Blend = {}
    else:
        held_out, validation = [0] * len(training), _blend(given.get("valid_data_path"))
    # Megatron takes the bounds of documents from the index too.
    boundaries = "index" if "dataloader_inter_document_masking" in given else "delimiter"
    return [
        Source(name, prefix, weight=training[prefix], validation_tokens=n, boundaries=boundaries)
        for (prefix, name), n in zip(_names(training).items(), held_out, strict=True)
    ] + [
        Source(f"validation/{name}", validation_paths=prefix, boundaries=boundaries)
        for prefix, name in _names(validation).items()
    ]


def _text(path: str) -> str:
    return Path(path).read_text(encoding="utf-8-sig")


def _blend(words: str | list[str] | None) -> Blend:
    """From prefixes, or weights and prefixes in turn."""
    words = words.split() if isinstance(words, str) else [str(word).strip() for word in words or ()]
    weights = [_checks.parse_number(word) for word in words[::2]]
    if len(words) % 2 == 0 and None not in weights:
        totals: dict[str, Any] = Counter()
        for weight, prefix in zip(weights, words[1::2], strict=True):
            totals[absolute(prefix, error=RecipeError)] += weight
        return dict(totals)
    blend: Blend = dict.fromkeys(absolute(prefix, error=RecipeError) for prefix in words)
    if len(blend) < len(words):
        raise RecipeError("A blend without weights names a prefix twice. Give it weights.")
    return blend


def _names(blend: Blend) -> dict[str, str]:
    """Names are part of the order, so they leave out the folder that a moved corpus changes."""
    folders = [prefix.split("/")[:-1] for prefix in blend]
    depth = len(os.path.commonprefix(folders))  # noqa: RUF071, these are lists of names
    return {prefix: "/".join(prefix.split("/")[depth:]) for prefix in blend}


def _training_share(split: str) -> float:
    shares = np.array(re.findall(r"[.0-9]+", split), float)
    return float(shares[0] / shares.sum())


def _tokens_after(share: float, prefix: str) -> int:
    """Those of the sequences that Megatron holds out: it divides their number, not their tokens."""
    path = f"{prefix}.idx"
    store = CachedStores().of(path)
    if not store.kind(path):
        raise RecipeError(f"{path} does not exist. Name each pair without its .bin or .idx.")
    with open_candidate(store, path) as file:
        if (index := megatron.parse_index(file)) is None:
            raise RecipeError(f"{path} is not one of Megatron's indexes. Check --data-path.")
        first = round(share * index.num_sequences)
        return sum(int(block.sum()) for block in megatron.lengths(file, index, first))
