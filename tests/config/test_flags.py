"""A flag is declared once, and its declaration decides parsing, checking and resuming."""

import argparse
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from megatron_opdv.config import flags
from megatron_opdv.config.settings import Settings
from megatron_opdv.data.dialect import STANDARD
from megatron_opdv.errors import UserError
from megatron_opdv.migrations.run_folder import upgrade_identity
from megatron_opdv.run import identity


@dataclass(frozen=True)
class Topic:
    share: "float" = flags.flag(
        0.5, "a share", allow_zero=True, maximum=1, requires=[flags.with_flag("folder")]
    )
    folder: "Path | None" = flags.flag(None, "a folder")
    names: "tuple[str, ...]" = flags.flag((), "some names")


def parse(line):
    parser = argparse.ArgumentParser()
    flags.add_flags(parser, flags.flags_of(Topic).values(), defaults=False)
    return flags.build_options(Topic, vars(parser.parse_args(line.split())))


@pytest.mark.fast
def test_one_declaration_parses_and_checks():
    assert parse("") == Topic()
    assert parse("--share 0 --folder ~/a --names b c --names d") == Topic(0, Path.home() / "a", (*"bcd",))
    for line, message in ("--share 2", "0 or more and at most 1"), ("--share 1", "without --folder"):
        with pytest.raises(UserError, match=message):
            parse(line)


@pytest.mark.fast
def test_a_fixed_flag_that_a_stored_run_lacks_had_its_default(tmp_path):
    def of(**changes):
        settings = Settings(hf_model="m", data_path="d", save="s", **changes)
        return identity.identity(settings, "m", "d", "t", STANDARD)

    stored = upgrade_identity({name: value for name, value in of().items() if name not in ("seed", "column")})
    assert identity.changes(stored, of(), tmp_path) == []
    assert identity.changes(stored, of(seed=7), tmp_path) == ["--seed was 1234 and is 7"]
    assert identity.changes({"hf_model": "m"}, of(seed=7), tmp_path) == []  # an imported model


def test_the_settings_import_without_torch():
    code = "import sys, megatron_opdv.config.parser; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
