"""Tells which annotations a file or a folder holds. A folder with labels is never taken for bare images.

"Bare" images have no annotations. YOLO means a set with a data.yaml, and YOLO_FOLDER one with only the label
files.
"""

import re
from contextlib import suppress
from pathlib import Path

from megatron_opdv.errors import UserError
from megatron_opdv.labelling.formats.coco_json import top_level_keys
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
# A word in a path that suggests labels: "train_labels.csv", "gt/1.txt", but not "length.txt"
_LABEL_WORD = re.compile(r"(?<![a-z])(labels?|annotations?|b?boxes|classes|coco|gt|ground.?truth)(?![a-z])")
_MASK_FOLDER = re.compile(r"masks?|labels?|annotations?|segmentation\w*|gt|ground.?truth")
# "instances_val2017.json", "_annotations.coco.json"
_COCO_FILE_NAME = re.compile(r"^instances_|coco\.json")
# The COCO data set keeps these beside its boxes.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")
_HEAD_BYTES = 2**20  # of a text file, in which an image's name is looked for


def json_format(path: Path) -> str | None:
    """Tell a JSON file's format by its top-level keys: COCO, LABELME, or None if other or unreadable."""
    with suppress(UserError):
        for key in top_level_keys(path):
            if key == "shapes":
                return LABELME
            if key == "annotations":
                return COCO
    return None


def json_error(path: Path) -> str | None:
    """Return the message on a .json file that does not parse, and None for any other file."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    try:
        list(top_level_keys(path))
    except UserError as error:
        return str(error)
    return None


def find_annotations(files: list[Path], folders: Folders) -> dict[str, list[Path]]:
    """Sort a folder's annotation files by format.

    Returns:
        The files of each format that is present, with the preferred format first. Of YOLO_FOLDER's label
        files only one is listed, as an example.
    """
    by_format: dict[str, list[Path]] = {name: [] for name in (VOC, YOLO, COCO, LABELME, YOLO_FOLDER)}
    other_json = []
    for file in files:
        suffix = file.suffix.lower()
        if suffix == ".xml":
            by_format[VOC].append(file)
        elif suffix in (".yaml", ".yml") and _is_yolo_settings(file, folders):
            by_format[YOLO].append(file)
        elif suffix == ".json" and folders.require_inside(file).is_file():
            if name := json_format(file):
                by_format[name].append(file)
            else:
                other_json.append(file)
        elif not by_format[YOLO_FOLDER] and is_label_file(file):
            by_format[YOLO_FOLDER].append(file)

    # A damaged file among good ones is kept, so that the reader says what is wrong with it.
    if by_format[LABELME]:
        image_stems = {file.stem for file in files if is_image(file)}
        by_format[LABELME] += [file for file in other_json if file.stem in image_stems]
    if by_format[COCO]:
        by_format[COCO] += [file for file in other_json if _COCO_FILE_NAME.search(file.name)]

    with_boxes = [file for file in by_format[COCO] if not file.name.startswith(_OTHER_COCO_TASKS)]
    if with_boxes:
        by_format[COCO] = with_boxes
    # Beside another format, XML files count only if one of them is Pascal VOC.
    has_other_formats = any(paths for name, paths in by_format.items() if name != VOC)
    if has_other_formats and not any(is_voc(file, folders) for file in by_format[VOC]):
        by_format[VOC] = []
    if by_format[YOLO]:  # the label files belong to that data.yaml
        by_format[YOLO_FOLDER] = []
    return {name: paths for name, paths in by_format.items() if paths}


def refuse_unread_labels(files: list[Path], folders: Folders) -> None:
    """Raise UserError if a folder's other files seem to label its images, in a format that is not read.

    Call it when `find_annotations` has found nothing, before the images are read without labels.
    """
    images = [file for file in files if is_image(file)]
    if not images:
        return
    names = {image.name.lower() for image in images}
    stems = {image.stem.lower() for image in images}
    photo_stems = {image.stem for image in images if not _is_in_mask_folder(image, folders)}
    for file in files:
        why = _sign_of_labels(file, folders, names, stems)
        if is_image(file) and file.stem in photo_stems and _is_in_mask_folder(file, folders):
            why = "it lies in a folder of masks and is named like a photo"
        if not why:
            continue
        if error := json_error(file):
            raise UserError(f"{error}, or pass --ignore-labels to read the images alone")
        raise UserError(
            f"{file} seems to hold labels, as {why}, but is not COCO, Pascal VOC, YOLO or LabelMe. "
            "Export the boxes as one of those, or pass --ignore-labels to read the images alone. "
            "Rows with questions need no `opdv data make`: train on their file."
        )


def _is_in_mask_folder(image: Path, folders: Folders) -> bool:
    """Whether an image lies below a folder with a name such as `masks`, `labels` or `gt`."""
    parents = folders.relative_parts(image)[:-1]
    return any(_MASK_FOLDER.fullmatch(name.lower()) for name in parents)


def _is_yolo_settings(path: Path, folders: Folders) -> bool:
    """Whether a YAML file is YOLO's data.yaml, by its name or else by its content."""
    if path.stem in ("data", "dataset"):  # if it is damaged, the reader says how
        return True
    with suppress(UserError):
        return bool(read_settings(path, folders))
    return False


def _sign_of_labels(file: Path, folders: Folders, image_names: set[str], image_stems: set[str]) -> str | None:
    """Return why a file seems to hold labels, or None. The images' names and stems are in lower case."""
    suffix = file.suffix.lower()
    if suffix in (".names", ".labels"):
        return "it lists classes"
    if suffix not in _TEXT_SUFFIXES + _TABLE_SUFFIXES or not folders.require_inside(file).is_file():
        return None
    relative_path = "/".join(folders.relative_parts(file))
    if _LABEL_WORD.search(relative_path.lower()):
        return "its path says"
    if file.stem.lower() in image_stems or file.stem.lower() in image_names:
        return "it is named like an image"
    if suffix in _TABLE_SUFFIXES:
        return "it is a table"
    if _names_in_text(file) & image_names:
        return "it names an image"
    return None


def _names_in_text(file: Path) -> set[str]:
    """Return whatever may be a file's name in the first MiB of a text file: its words and CSV cells.

    They are in lower case.
    """
    with file.open("rb") as stream:
        text = stream.read(_HEAD_BYTES).decode(errors="replace").lower()
    words = re.findall(r"[\w.-]+", text)
    cells = [cell.strip() for cell in re.split(r'[\n\t,;"/\\]', text)]
    names = {*words, *cells}
    without_ids = {name.partition("-")[2] for name in names}  # Label Studio puts an id before each name
    return names | without_ids
