"""Runs the examples of every page, in order, in an empty folder, and those of the docstrings.

A `python` block is run; those that follow each other share one process. A block marked
`file=NAME` is saved under that name. A block marked `sh run` is run by bash.
"""

import doctest
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pipeline_data
from pipeline_data._allow import WORDS
from pipeline_data.cli.tokenize.arguments import ALLOW_WORDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *ROOT.glob("BUILD.md"), *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_SUFFIXES = (".py", ".pyi", ".pyx", ".pxi", ".h")
BLOCK = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_to_run(page):
    blocks = BLOCK.findall(page.read_text())
    return [
        (info, body) for info, body in blocks if re.fullmatch(r"python|sh run|.* file=.*", info)
    ]


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", [*filter(blocks_to_run, PAGES)], ids=name_of)
def test_the_examples_run(page, tmp_path):
    if page.name == "guide.md" and torch.__version__ < "2.7":
        pytest.skip("this torch's pipeline schedules have no scale_grads")
    script = ""
    for info, body in [*blocks_to_run(page), ("sh run", "")]:
        if info == "python":
            script += body
        elif info == "sh run":
            (tmp_path / "example.py").write_text(script)
            run(["bash", "-euo", "pipefail", "-c", f"python example.py\n{body}"], tmp_path)
            script = ""
        else:
            file = tmp_path / info.partition(" file=")[2]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(body)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("pipeline_data", "csrc", "tools", "tests")]
    files = [f for folder in folders for f in folder.rglob("*") if f.suffix in SOURCE_SUFFIXES]
    named = {(f, page) for f in files for page in re.findall(r"docs/[\w/]+\.md", f.read_text())}
    assert named
    assert not [(file, page) for file, page in named if not (ROOT / page).exists()]


def test_the_reference_lists_all_its_pages():
    index = ROOT / "docs" / "reference" / "README.md"
    for page in set(index.parent.glob("*.md")) - {index}:
        assert f"]({page.name})" in index.read_text()


def test_the_manual_has_every_public_name_and_every_word_of_allow():
    manual = "".join(page.read_text() for page in PAGES)
    for name in [*pipeline_data.__all__, *WORDS, *ALLOW_WORDS]:
        assert re.search(rf"\b{name}\b", manual), name


@pytest.mark.slow
def test_the_keywords_for_a_hugging_face_model_keep_documents_apart(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    np.save(tmp_path / "tokens.npy", np.arange(1000) % 7)
    sources = [pipeline_data.Source("a", tmp_path / "tokens.npy")]
    recipe = pipeline_data.Recipe(sources, seq_len=16, global_batch_size=2, eot_token_id=0)
    stream = pipeline_data.TokenStream(recipe)
    with pipeline_data.PipelineLoader(stream, micro_batch_size=2) as loader:
        micro = next(iter(loader)).micro(0)

    blocks = dict(BLOCK.findall((ROOT / "docs" / "reference" / "trainers.md").read_text()))
    names = {"model": model, "micro": micro, "F": torch.nn.functional}
    exec(blocks["py file=own_loop.py"], names)
    documents = micro.input_ids.flatten().split(micro.cu_seqlens.diff().tolist())
    one_by_one = torch.cat([model(document[None]).logits[0] for document in documents])
    torch.testing.assert_close(names["logits"].flatten(0, 1), one_by_one)


EXPORTS = {name: getattr(pipeline_data, name) for name in pipeline_data.__all__}
CLASSES = [v for v in EXPORTS.values() if inspect.isclass(v) and not issubclass(v, Exception)]


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_a_public_class_explains_its_arguments_and_has_an_example_that_runs(
    kind, tmp_path, monkeypatch
):
    explained = inspect.getdoc(kind).partition("Example:")[0]
    for name in inspect.signature(kind).parameters:
        assert name.startswith("_") or re.search(rf"^    (\w+, )*{name}[,:]", explained, re.M), name

    monkeypatch.chdir(tmp_path)
    for name, texts in {"web": ["w0", "w1", "w2"], "code": ["c0"]}.items():
        np.save(f"{name}.npy", np.arange(1000))
        Path(f"{name}.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    sources = [pipeline_data.Source("web", "web.npy")]
    names = EXPORTS | {
        "np": np,
        "recipe": pipeline_data.Recipe(sources, seq_len=8, global_batch_size=4),
        "context": pipeline_data.SourceContext(0, 0, 1, 0, 0, 0),
    }
    example = doctest.DocTestParser().get_doctest(kind.__doc__, names, kind.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
