"""The search as a part of a run: which rows are searched, by which rank, and what becomes of each.

The search looks for a crop of each row's image to show the teacher. A "finding" is its result for one row: a
crop; or none, so that the teacher takes the "sharp" view, the whole image at a higher resolution; or that the
row is left out, as neither would help. The "journal" is the run folder's file of findings, and its "basis" is
the settings that they depend on.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch

from megatron_opdv.data.sharpness import MIN_GAIN, gain
from megatron_opdv.data.sheet import contact_sheet
from megatron_opdv.data.survey import views_at
from megatron_opdv.distributed.world import World
from megatron_opdv.errors import RowError, UserError
from megatron_opdv.run import found_crops
from megatron_opdv.run.found_crops import Finding
from megatron_opdv.run.progress import with_time_left
from megatron_opdv.storage import Record, replacing
from megatron_opdv.training.planning.budget import budget_memory
from megatron_opdv.training.planning.plan import Plan
from megatron_opdv.training.search.finder import CropFinder, open_finder

log = logging.getLogger(__name__)

# The keys of a run's identity that decide which image and question a row index stands for.
_ROW_KEYS = ("data_path", "column", "real_chats")
_MODEL_KEYS = ("hf_model", "chat_template", "system_prompt", "enable_thinking", "images_scaled_to")
_IMAGE_FLAGS = ("max_pixels", "min_pixels", "no_image_splitting", "teacher_max_pixels", "max_prompt_length")


def search_crops(plan: Plan, world: World, stop_requested: Callable[[], bool]) -> bool:
    """Give its crop to each row that the run will reach, searching those that its folder does not have yet.

    Every rank calls this, before the student loads. It does nothing unless the positive view is `search`.

    Args:
        stop_requested: Asked on every rank after each few rows, and must answer alike on all.

    Returns:
        False if it was asked to stop before it was done.

    Raises:
        UserError: If no row has a view that is better than the student's.
    """
    if plan.data.schedule.checked.row_check.positive_view != "search":
        return True
    with ExitStack() as stack:
        return _Search(plan, world, stack).run(stop_requested)


class _Search:
    """One start's search. All ranks hold the same findings, and rank 0 stores them."""

    def __init__(self, plan: Plan, world: World, stack: ExitStack) -> None:
        self._plan = plan
        self._settings = plan.settings
        self._world = world
        self._stack = stack
        self._schedule = plan.data.schedule
        self._checked = plan.data.schedule.checked
        self._finder: CropFinder | None = None
        self._findings = world.from_first_rank(self._open_journal)

    def run(self, stop_requested: Callable[[], bool]) -> bool:
        """Search until every row of the steps is done. A row that is left out lets a later one move up.

        Return False if `stop_requested` ended it early, and else True.
        """
        ranks = self._world.size
        self._apply_findings()
        if self._unsearched_rows():  # a run that cannot fit is refused now, and not hours later
            budget_memory(self._plan.workload, self._plan.data, self._world)
        while waiting := self._unsearched_rows():
            log.info("Searching the crops of %s row(s).", f"{len(waiting):,}")
            for start in with_time_left(range(0, len(waiting), ranks), "searching", self._world.rank):
                self._search(waiting[start : start + ranks])
                if stop_requested():
                    return False
            self._apply_findings()
        self._world.from_first_rank(self._report)
        return True

    def _open_journal(self) -> dict[int, Finding]:
        """Return what this run, or the one that it continues, has found, and begin the journal with that."""
        plan = self._plan
        rows_basis: Record = {key: plan.identity[key] for key in _ROW_KEYS}
        basis = rows_basis | {key: plan.identity[key] for key in _MODEL_KEYS}
        basis |= {name: getattr(self._settings, name) for name in _IMAGE_FLAGS}

        findings = {}
        if plan.start and plan.start_step:  # steps were taken on these crops, so they stay under any limits
            findings = found_crops.read_findings(plan.start.path.parent, rows_basis)
        findings = found_crops.read_findings(self._settings.save, basis) | findings
        found_crops.start_journal(self._settings.save, basis, findings.values())
        return findings

    def _unsearched_rows(self) -> list[int]:
        """Return the rows with an image that the run's steps draw and that have no finding, ascending."""
        drawn: set[int] = set()
        for step in range(1, self._settings.train_iters + 1):
            drawn.update(row for _, row in self._schedule.rows(step))
        return sorted(row for row in drawn - self._findings.keys() if self._checked.good[row].sizes)

    def _search(self, indices: Sequence[int]) -> None:
        """Search these rows, at most one on each rank, and store the findings."""
        world = self._world
        with world.failing_together():
            own = [self._search_row(indices[world.rank])] if world.rank < len(indices) else []
        findings = []
        for rank_findings in world.all_gather(own):
            findings += rank_findings
        self._findings.update((finding.row, finding) for finding in findings)
        world.from_first_rank(partial(found_crops.add_findings, self._settings.save, findings))

    def _search_row(self, index: int) -> Finding:
        """Search one row on this rank.

        The row is left out if it gets no crop, its sharp view shows no more than the student's, and the
        teacher is not another model. A bad row raises RowError under --on-bad-row error, and else gets no
        crop.
        """
        try:
            crop = self._open_finder().find(self._checked.rows[index])
        except RowError as error:
            if self._settings.on_bad_row == "error":
                raise RowError(f"{error}\nFix it, or pass --on-bad-row skip, and run again.") from None
            return Finding(index, None)  # its step will list it as bad
        is_sharper = gain(self._checked.row_check, self._checked.good[index]) >= MIN_GAIN
        has_teacher = bool(crop or is_sharper or self._plan.teacher)
        return Finding(index, crop, left_out=not has_teacher)

    def _open_finder(self) -> CropFinder:
        """Return the finder, loading its model on first use: a resume seldom needs it."""
        if self._finder is None:
            data = self._plan.data
            opened = open_finder(
                self._plan.source,
                data.prompts,
                # The student's model searches, and cannot read prompts that are built for another model.
                data.prompts if self._plan.teacher else data.teacher_prompts,
                self._settings.max_prompt_length,
                self._world.device,
                torch.bfloat16 if self._settings.layout.bf16 else torch.float32,
            )
            self._finder = self._stack.enter_context(opened)
        return self._finder

    def _apply_findings(self) -> None:
        """Give the rows their crops, and take those that have no teacher out of the order.

        Raises UserError if that leaves no row to train on.
        """
        findings = self._findings.values()
        self._checked.rows.found_crops = {
            finding.row: finding.crop.box for finding in findings if finding.crop
        }
        left_out = {finding.row for finding in findings if finding.left_out}
        if not left_out:
            return
        if self._plan.data.replay:  # saved rollouts decide each step's rows
            has_no_row = len(left_out) == len(findings)
        else:
            has_no_row = len(left_out.union(self._schedule.left_out)) >= self._schedule.size
        if has_no_row:
            raise UserError(
                "--positive-view search found no crop that helps on any row, and a sharp view would show "
                "no more than the student's: there is nothing to teach. Lower --max-pixels, or give boxes."
            )
        self._schedule.keep_order(sorted(left_out.union(self._schedule.left_out)))

    def _report(self) -> None:
        """Log what was found, and draw a contact sheet of the crops."""
        cropped = sorted(self._checked.rows.found_crops)
        left_out = sum(finding.left_out for finding in self._findings.values())
        sharp = len(self._findings) - len(cropped) - left_out
        message = f"Search: {len(cropped):,} row(s) have a crop, and {sharp:,} take the sharp view."
        if left_out:
            fate = "are replayed all the same" if self._plan.data.replay else "are left out"
            message += f" {left_out:,} have no view that is better than the student's, and {fate}."
        sheet_path = self._settings.save / found_crops.FOLDER / found_crops.SHEET
        if cropped:
            with suppress(RowError), replacing(sheet_path) as path:  # a step reports a row that has gone bad
                views = views_at(1, self._plan.method.teacher_views)
                contact_sheet(self._checked.rows, cropped, views).save(path, "PNG", compress_level=1)
            message += f" Look at {sheet_path}."
        log.info("%s", message)
