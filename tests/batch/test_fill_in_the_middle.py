import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from pipeline_data import FillInTheMiddle, RecipeError, Source, TokenWriter
from tests.cli.support import texts
from tests.corpora import stream_of, write_megatron, write_npy, write_raw
from tools.specification import ORDER

PRE, MID, SUF, END = 70_001, 70_002, 70_003, 0
TEXTS = texts(150, num_words=12)


def parts_of(tokens):
    """What stands before and after the suffix, and the suffix."""
    suffix, middle = tokens.index(SUF), tokens.index(MID)
    assert tokens[0] == PRE and sum(token >= PRE for token in tokens) == 3
    return tokens[1:suffix], tokens[middle + 1 :], tokens[suffix + 1 : middle]


def segments_of(stream, step):
    """Without their delimiters. One that its row cuts off has the row's last target too."""
    batch = stream.batch(step)
    for inputs, targets, ids in zip(batch.input_ids, batch.targets, batch.segment_ids, strict=True):
        assert ((targets[:-1] == inputs[1:]) | (targets[:-1] == -100)).all()
        own = [inputs[ids == number].tolist() for number in range(ids[-1] + 1)]
        own[-1] += [int(targets[-1])] * bool(own[-1][-1] != END and targets[-1] >= 0)
        yield from ([*itertools.takewhile(END.__ne__, tokens)] for tokens in own)


@given(
    lengths=st.lists(st.integers(1, 40), min_size=5, max_size=20),
    options=st.sampled_from([{}, {"packing": "best_fit"}, {"shuffle": "documents"}]),
    step=st.integers(0, 9),
)
def test_undoing_it_gives_each_segment_but_for_three_tokens(
    tmp_path_factory, lengths, options, step
):
    tokens = 1 + np.arange(sum(lengths) + 30)
    tokens[np.cumsum([30, *lengths]) - 1] = END
    source = Source("a", write_megatron(tmp_path_factory.mktemp("a") / "a", tokens), **options)
    transform = FillInTheMiddle(PRE, MID, SUF, rate=1)
    plain, changed = (
        stream_of(replace(source, transforms=own), seq_len=24, eot_token_id=END)
        for own in ([], [transform])
    )
    assert np.array_equal(plain.batch(step).position_ids, changed.batch(step).position_ids)
    for old, new in zip(segments_of(plain, step), segments_of(changed, step), strict=True):
        assert new == old if len(old) < 4 else [*itertools.chain(*parts_of(new))] == old[:-3]


def test_it_follows_the_specification_and_its_rates_and_each_pass_cuts_elsewhere(tmp_path):
    tokens = np.tile([*range(1, 200), END], 4000)
    transform = FillInTheMiddle(PRE, MID, SUF, rate=0.3, spm_rate=0.8)
    source = Source(
        "a", write_megatron(tmp_path / "a", tokens), packing="whole", transforms=[transform]
    )
    stream = stream_of(source, seq_len=200, global_batch_size=4000, eot_token_id=END, seed=4)
    passes = [
        stream.batch(step).input_ids[np.argsort(stream.locate(step).offset)] for step in (0, 1)
    ]
    for number, row in enumerate(passes[1][:50].tolist()):
        assert row == [*ORDER.filled_in([*range(1, 200)], transform, 4, "a", 0, 1, number, 0), END]
    first, second = (rows[:, 0] == PRE for rows in passes)
    assert first.mean() == pytest.approx(0.3, abs=0.02)
    assert (passes[0][first, 1] == SUF).mean() == pytest.approx(0.8, abs=0.03)
    assert (first & second).mean() == pytest.approx(0.09, abs=0.02)
    assert (passes[0] == passes[1])[first & second].all(axis=1).mean() < 0.02


def test_a_loss_mask_moves_with_its_tokens(tmp_path):
    tokens = np.tile([*range(1, 20), END], 50)
    path = write_megatron(tmp_path / "a", tokens)
    write_raw(f"{path}.loss", (tokens == END) | (tokens > 8), "uint8")
    source = Source("a", path, packing="whole", transforms=[FillInTheMiddle(PRE, MID, SUF, rate=1)])
    batch = stream_of(source, seq_len=20, global_batch_size=50, eot_token_id=END).batch(0)
    following, is_target = batch.input_ids[:, 1:], batch.targets[:, :-1] >= 0
    is_text = following < PRE
    assert np.array_equal(is_target[is_text], ((following == END) | (following > 8))[is_text])
    assert not is_text.all()


def trained(kind):
    """Both have tokens that are a part of a character. The second puts a space before a text."""
    special = ["</s>", "<file>"]
    if kind == "byte level":
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(TEXTS, 275, show_progress=False, special_tokens=special)
        return tokenizers.Tokenizer.from_str(tokenizer.to_str())
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("a", "t"), ("c", "at"), ("m", "at")]
    names = [*special, *(f"<0x{n:02X}>" for n in range(256)), *"▁theacmson", *map("".join, merges)]
    model = tokenizers.models.BPE({t: n for n, t in enumerate(names)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    steps = [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    tokenizer.decoder = tokenizers.decoders.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("kind", ["byte level", "fallback"])
@pytest.mark.parametrize("options", [{}, {"packing": "whole"}])
def test_with_a_tokenizer_it_cuts_between_characters(tmp_path, kind, options):
    tokenizer = trained(kind)
    ids = [[*tokenizer.encode(text.replace("on", "on<file>")).ids, END] for text in TEXTS]
    source = Source("a", write_megatron(tmp_path / "a", np.concatenate(ids)), **options)
    transform = FillInTheMiddle(PRE, MID, SUF, rate=1, tokenizer=tokenizer)
    plain, changed = (
        stream_of(
            replace(source, transforms=own), seq_len=96, global_batch_size=50, eot_token_id=END
        )
        for own in ([], [transform])
    )
    changed, num_inside_tokens = pickle.loads(pickle.dumps(changed)), 0
    spellings = spellings_of(tokenizer)
    for old, new in zip(segments_of(plain, 1), segments_of(changed, 1), strict=True):
        assert len(new) == len(old)
        if len(old) >= 4:
            parts = parts_of(new)
            whole, *spelt = (b"".join(spellings[n] for n in own) for own in (old, *parts))
            assert whole.startswith(b"".join(spelt)) and len(b"".join(spelt)) >= len(whole) - 40
            for place in itertools.accumulate(map(len, spelt[:2])):
                assert place == 0 or whole[place] & 0xC0 != 0x80
            kept = [*itertools.chain(*parts)]
            assert kept.count(1) == b"".join(spelt).count(b"<file>")
            num_inside_tokens += kept != old[:-3]
    assert num_inside_tokens > 5


def spellings_of(tokenizer):
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    byte_of = {chr(256 + n): byte for n, byte in enumerate(hidden)}
    is_byte_level = "ByteLevel" in tokenizer.to_str()

    def spelling(token):
        if is_byte_level:
            return bytes(byte_of.get(character, ord(character)) for character in token)
        return bytes.fromhex(token[3:5]) if token[:3] == "<0x" else token.replace("▁", " ").encode()

    return {number: spelling(token) for token, number in tokenizer.get_vocab().items()}


def test_what_is_refused(tmp_path):
    source = Source("a", write_npy(tmp_path / "a.npy", range(99)))
    lossy = trained("byte level")
    lossy.normalizer = tokenizers.normalizers.Lowercase()
    for transform, options, message in [
        (FillInTheMiddle(1, 2, 100), {"vocab_size": 100}, "id 100, but vocab_size is 100"),
        (FillInTheMiddle(1, 2, 3), {"eot_token_id": 2}, "has the delimiter"),
        (FillInTheMiddle(1, 2, 3, tokenizer=trained("fallback")), {"vocab_size": 100}, "wrote the"),
        (FillInTheMiddle(1, 2, 3, tokenizer=lossy), {}, "does not give back"),
    ]:
        with pytest.raises(RecipeError, match=message):
            stream_of(replace(source, transforms=[transform]), **options)
    with pytest.raises(RecipeError, match="three different ids"):
        FillInTheMiddle(0, 0, 0)
    with pytest.raises(RecipeError, match="write 0.5"):
        FillInTheMiddle(1, 2, 3, rate=50)


@pytest.mark.parametrize("options", [{}, {"packing": "whole"}, {"shuffle": "documents"}])
@pytest.mark.parametrize("bos_token_id", [None, 1])
def test_it_does_not_cut_off_an_ending_that_the_recipe_forgot(tmp_path, options, bos_token_id):
    path = write_megatron(tmp_path / "a", np.tile([*range(1, 10), 99], 40), lengths=[10] * 40)
    source = Source("a", path, transforms=[FillInTheMiddle(PRE, MID, SUF, rate=1)], **options)
    settings = {"seq_len": 20, "bos_token_id": bos_token_id}
    with pytest.raises(RecipeError, match="cut off the id 99.*eot_token_id=99"):
        stream_of(source, **settings)
    assert (stream_of(source, eot_token_id=99, **settings).batch(0).targets == 99).sum() == 16
    assert PRE in stream_of(source, allow="wrong_delimiter", **settings).batch(0).input_ids


def masked_documents(folder, tokens, mask, **options):
    with TokenWriter(folder / "a", vocab_size=100) as writer:
        for _ in range(100):
            writer.add(tokens, loss_mask=mask)
    transforms = [FillInTheMiddle(PRE, MID, SUF, rate=1)]
    source = Source("a", folder / "a", packing="whole", passes=1, transforms=transforms)
    return stream_of(source, seq_len=len(tokens), global_batch_size=100, **options).batch(0)


@pytest.mark.parametrize("eot_token_id", [None, 2, 3])
@pytest.mark.parametrize("tail", [[], [9]])
def test_a_chat_keeps_the_token_that_ends_its_answer(tmp_path, eot_token_id, tail):
    tokens, mask = [7, 7, 7, *range(10, 20), 2, *tail], [0] * 3 + [1] * 11 + [0] * len(tail)
    batch = masked_documents(tmp_path, tokens, mask, eot_token_id=eot_token_id)
    assert (batch.targets[:, 12] == 2).all() and (batch.input_ids[:, 0] == PRE).all()
    assert not np.isin(batch.targets, [7, 9]).any()


def test_a_masked_token_after_the_first_stays_masked(tmp_path):
    tokens, mask = [1, 99, *range(10, 20), 2], [0, 0] + [1] * 11
    batch = masked_documents(tmp_path, tokens, mask, bos_token_id=1, eot_token_id=2)
    assert (batch.input_ids == 99).sum() > 90 and 99 not in batch.targets


def test_a_line_break_at_the_end_of_every_document_is_no_delimiter(tmp_path):
    path = write_megatron(tmp_path / "a", np.tile([1, 2, 10, 3, 4, 5, 10], 40), lengths=[7] * 40)
    source = Source("a", path, packing="whole", transforms=[FillInTheMiddle(PRE, MID, SUF, rate=1)])
    assert PRE in stream_of(source, seq_len=7).batch(0).input_ids
