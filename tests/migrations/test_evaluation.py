"""`opdv eval` goes on in the folders that earlier releases began."""

import json
import os
import shutil

from tests.processes import Forked


def evaluate(stored, output):
    """Run the command that the stored evaluation was made with."""
    paths = "--hf-model", stored / "model", "--data-path", stored / "data/rows.jsonl", "--output", output
    Forked("eval", *paths, "--max-response-length=3").ends()


def test_a_stored_evaluation_goes_on_in_its_folder_unless_the_weights_are_newer(second_release):
    stored = second_release
    (settings,) = stored.glob("eval/*/settings.json")
    times = settings.stat()
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model": str(stored / "model")}))
    os.utime(settings, ns=(times.st_atime_ns, times.st_mtime_ns))
    newer = shutil.copytree(stored / "eval", stored / "newer")
    evaluate(stored, stored / "eval")
    assert list(stored.glob("eval/*/settings.json")) == [settings]
    (stored / "model/model.safetensors").touch()
    evaluate(stored, newer)
    assert len(list(newer.glob("*/settings.json"))) == 2


def test_responses_under_a_whole_fingerprint_keep_their_folder_and_file(third_release):
    (responses,) = third_release.glob("eval/*/*.jsonl")
    evaluate(third_release, third_release / "eval")
    assert list(third_release.glob("eval/*/*.jsonl")) == [responses]
