"""Tells which annotations a file or a folder holds. A folder with labels is never taken for bare images."""

import re
from contextlib import suppress
from pathlib import Path

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.coco import top_level_keys
from megatron_opdv.labelling.formats.files import Folders, is_image
from megatron_opdv.labelling.formats.voc import is_voc
from megatron_opdv.labelling.formats.yolo import read_settings
from megatron_opdv.labelling.formats.yolo_folder import is_label_file

VOC = "Pascal VOC"
YOLO = "YOLO"
COCO = "COCO"
LABELME = "LabelMe"
YOLO_FOLDER = "YOLO label"

_TEXT_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".yaml", ".yml")
_TABLE_SUFFIXES = (".xlsx", ".xls", ".parquet", ".arrow", ".tfrecord", ".mat")
_LABEL_WORD = re.compile(r"(?<![a-z])(labels?|annotations?|b?boxes|classes|coco|gt|ground.?truth)(?![a-z])")
_MASK_FOLDER = re.compile(r"masks?|labels?|annotations?|segmentation\w*|gt|ground.?truth")
# The COCO data set keeps these beside its boxes.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")
_HEAD_BYTES = 2**20


def json_kind(path: Path) -> str | None:
    """Return COCO, LABELME, or None for any other JSON and for a file that breaks before it tells."""
    with suppress(UserError):
        for key in top_level_keys(path):
            if key == "shapes":
                return LABELME
            if key == "annotations":
                return COCO
    return None


def find_annotations(files: list[Path], folders: Folders) -> dict[str, list[Path]]:
    """Sort a folder's annotation files by format. The first format is the one to read."""
    found: dict[str, list[Path]] = {kind: [] for kind in (VOC, YOLO, COCO, LABELME, YOLO_FOLDER)}
    image_stems = {file.stem for file in files if is_image(file)}
    unknown_json: list[Path] = []
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".xml":
            found[VOC].append(file)
        elif suffix in (".yaml", ".yml") and _is_yolo_settings(file, folders):
            found[YOLO].append(file)
        elif suffix == ".json" and folders.inside(file).is_file():
            kind = json_kind(file)
            (found[kind] if kind else unknown_json).append(file)
        elif not found[YOLO_FOLDER] and is_label_file(file):
            found[YOLO_FOLDER].append(file)

    # The reader says what is wrong with a damaged file among good ones.
    if found[LABELME]:
        found[LABELME] += [file for file in unknown_json if file.stem in image_stems]
    if found[COCO]:
        found[COCO] += [file for file in unknown_json if re.search(r"^instances_|coco\.json", file.name)]
    with_boxes = [file for file in found[COCO] if not file.name.startswith(_OTHER_COCO_TASKS)]
    found[COCO] = with_boxes or found[COCO]
    has_other_kinds = any(paths for kind, paths in found.items() if kind != VOC)
    if has_other_kinds and not any(is_voc(file, folders) for file in found[VOC]):
        found[VOC] = []
    if found[YOLO]:
        found[YOLO_FOLDER] = []
    return {kind: paths for kind, paths in found.items() if paths}


def refuse_unread_labels(files: list[Path], folders: Folders) -> None:
    """Refuse a folder whose other files seem to label its images, in a format that is not read."""
    images = [file for file in files if is_image(file)]
    names = {image.name.lower() for image in images}
    stems = {image.stem.lower() for image in images}
    photo_stems = {image.stem for image in images if not _is_in_mask_folder(image, folders)}
    for file in files if images else []:
        why = _why_labels(file, folders, names, stems)
        if is_image(file) and file.stem in photo_stems and _is_in_mask_folder(file, folders):
            why = "it lies in a folder of masks and is named like a photo"
        if why:
            raise UserError(
                f"{file} seems to hold labels, as {why}, but is not COCO, Pascal VOC, YOLO or LabelMe. "
                "Export the boxes as one of those, or pass --ignore-labels to read the images alone. "
                "Rows with questions need no `opdv data make`: train on their file."
            )


def _is_in_mask_folder(image: Path, folders: Folders) -> bool:
    return any(_MASK_FOLDER.fullmatch(name.lower()) for name in folders.parts(image)[:-1])


def _is_yolo_settings(path: Path, folders: Folders) -> bool:
    if path.stem in ("data", "dataset"):  # if it is damaged, the reader says how
        return True
    with suppress(UserError):
        return bool(read_settings(path, folders))
    return False


def _why_labels(file: Path, folders: Folders, image_names: set[str], image_stems: set[str]) -> str | None:
    suffix = file.suffix.lower()
    if suffix in (".names", ".labels"):
        return "it lists classes"
    if suffix not in _TEXT_SUFFIXES + _TABLE_SUFFIXES or not folders.inside(file).is_file():
        return None
    if _LABEL_WORD.search("/".join(folders.parts(file)).lower()):
        return "its path says"
    if file.stem.lower() in image_stems or file.stem.lower() in image_names:
        return "it is named like an image"
    if suffix in _TABLE_SUFFIXES:
        return "it is a table"

    with file.open("rb") as stream:
        text = stream.read(_HEAD_BYTES).decode(errors="replace").lower()
    words = set(re.findall(r"[\w.-]+", text)) | {cell.strip() for cell in re.split(r'[\n\t,;"/\\]', text)}
    words |= {word.partition("-")[2] for word in words}  # Label Studio puts an id before each name
    return "it names an image" if words & image_names else None
