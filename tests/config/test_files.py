"""--config."""

import pytest

from megatron_opdv.config.files import as_yaml
from megatron_opdv.config.parser import read_flags
from megatron_opdv.errors import UserError

pytestmark = pytest.mark.fast


@pytest.fixture
def read(tmp_path):
    def flags(*texts, line="", encoding="utf-8"):
        paths = [tmp_path / f"{place}.yaml" for place in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding=encoding)
        given = read_flags([*(f"--config={path}" for path in paths), *line.split()])
        return {name: value for name, value in given.items() if name != "config"}

    return flags


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_means_what_its_flags_mean(read, encoding):
    text = """# a comment\r
lr: 1e-6
global_batch_size: 48
--split: 95,5
data-path: [0.7, a.jsonl, 0.3, b c.jsonl]
bf16: yes
sequence-parallel: false
load:
system-prompt: no
vllm-flags: --enforce-eager
lora-targets: q_proj
"""
    line = "--lr=1e-6 --global-batch-size=48 --split=95,5 --bf16 --system-prompt=no --lora-targets=q_proj"
    words = [
        *line.split(),
        "--vllm-flags=--enforce-eager",
        "--data-path",
        "0.7",
        "a.jsonl",
        "0.3",
        "b c.jsonl",
    ]
    assert read(text, encoding=encoding) == read_flags(words)


def test_later_files_and_the_command_line_win(read):
    first = "lr: 1\nseed: 1\nbf16: true\ncolumn: [a=b, c=d]\ntrain-iters: 9\nvalid-data-path: v"
    got = read(first, "seed: 2\nbf16: false", line="--lr=3 --column=e=f --epochs=2 --split=9,1")
    assert got == {"lr": 3, "seed": 2, "column": ["e=f"], "epochs": 2, "split": "9,1"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\njsd-alfa: 1", "line 2: --jsd-alfa is not a flag. Did you mean --jsd-alpha"),
        ("lr: 1\nlr: 2", "line 2: lr is given twice"),
        ("lr: fast", "line 1: argument --lr: invalid float"),
        ("jsd-alpha: 2", "line 1: --jsd-alpha must be 0 or more"),
        ("bf16: 16", "line 1: bf16 is a switch"),
        ("fp16: true", "line 1: Megatron's --fp16 would have no effect"),
        ("data:\n  path: a", "line 1: .*no sections"),
        ("config: other.yaml", "cannot stand in a file"),
        ("- lr", "one flag a line"),
        ("lr: [", "is not YAML"),
        ("a: !!python/name:os.getcwd ''", "--a is not a flag"),
        ("#" * 2**20 + "\n", "over 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_names_its_line(read, text, message):
    with pytest.raises(UserError, match=f"0.yaml.*{message}"):
        read(text)


def test_what_a_run_writes_reads_back_from_any_folder(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").touch()
    line = "--hf-model=org/name --data-path 0.5 a 0.5 b* --save=run --lr=1e-7 --bf16 --split=9,1 --seed=0"
    for prompt in "null", "  two\nlines: # 七 ", "-1", "":
        given = read_flags([*line.split(), f"--system-prompt={prompt}"])
        paths = {"data_path": ["0.5", f"{tmp_path}/a", "0.5", f"{tmp_path}/b*"], "save": f"{tmp_path}/run"}
        assert read(as_yaml(given)) == given | paths
