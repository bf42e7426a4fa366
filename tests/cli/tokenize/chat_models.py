"""Small chat models with the habits of real ones."""

import itertools

import pytest
import tokenizers

from ..support import documents_in, masks_in

transformers = pytest.importorskip("transformers")

TOKENIZE = ["tokenize", "in", "--out", "out", "--tokenizer", "model"]
SPECIAL = ["<s>", "</s>", "<|open|>", "<|close|>", "<|body|>", "<|call|>", "<|more|>"]
EACH = "{% for m in messages %}"
PROMPT = "{% endfor %}{% if add_generation_prompt %}"
# In the manner of several families of models.
TEMPLATES = {
    "smollm": "{% if messages[0].role != 'system' %}<|open|>system\nBe kind.<|close|>\n{% endif %}"
    + EACH
    + "<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n"
    + PROMPT
    + "<|open|>assistant\n{% endif %}",
    "llama": "{{ bos_token }}"
    + EACH
    + "<|open|>{{ m.role }}<|body|>\n\n{{ m.content | trim }}<|close|>"
    + PROMPT
    + "<|open|>assistant<|body|>\n\n{% endif %}",
    "gemma": "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns') }}"
    "{% endif %}<|open|>{{ m.role | replace('assistant', 'model') }}\n"
    "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content | trim }}<|close|>\n" + PROMPT + "<|open|>model\n{% endif %}",
    # Only the last answer keeps its thoughts, and it gets empty ones if it has none.
    "qwen": EACH + "<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% if loop.last and '</think>' not in m.content %}<think></think>{% endif %}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{% else %}{{ m.content }}{% endif %}<|close|>\n" + PROMPT + "<|open|>assistant\n{% endif %}",
    "plain": EACH + "{{ m.role | upper }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else ' ' }}" + PROMPT + "ASSISTANT: {% endif %}",
}
MARKED = (
    EACH + "<|open|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "<|close|>{% endgeneration %}{% else %}{{ m.content }}<|close|>{% endif %}{{ '\\n' }}"
    "{% endfor %}"
)


def chat(*texts, system=None):
    turns = zip(itertools.cycle(["user", "assistant"]), texts)
    return [{"role": r, "content": c} for r, c in [*[("system", system)] * bool(system), *turns]]


CHAT = chat("Hi 雪", "Hello 🙂", "And?", "Bye", system="Be brief.")


def write_model(template):
    """A tokenizer of bytes, with one token that can reach from a header into an answer."""
    level = tokenizers.pre_tokenizers.ByteLevel
    vocab = {token: n for n, token in enumerate([*sorted(level.alphabet()), "ĊĊ"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = level(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(["<think>", "</think>"])
    model = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    model.save_pretrained("model")
    return model


def learnt(model, folder="out"):
    """For each chat, the text of each run of tokens with loss."""
    return [
        [
            model.decode([token for token, _ in run])
            for has_loss, run in itertools.groupby(zip(*each, strict=True), lambda pair: pair[1])
            if has_loss
        ]
        for each in zip(documents_in(folder), masks_in(folder), strict=True)
    ]
