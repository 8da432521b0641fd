"""Small made-up copies of the benchmarks, with the file names, columns and types of the published ones."""

import base64
import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

VSTAR_ENDING = "Answer with the option's letter from the given choices directly."


def png(shade):
    """Return a PNG whose red channel, `shade`, tells which row it belongs to."""
    buffer = io.BytesIO()
    Image.new("RGB", (40, 32), (shade, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def feature(shade):
    """Return an image as the `datasets` library stores it."""
    return {"bytes": png(shade), "path": None}


def encoded(shade):
    """Return an image as base64 text."""
    return base64.b64encode(png(shade)).decode()


def write(path, rows):
    """Write a parquet file with row groups of three."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)


def vstar(folder):
    """Write four questions of V*. Only the first ends in the instruction, and one label is in lower case."""
    materials = "(A) rubber\n(B) cotton\n(C) kevlar\n(D) leather"
    colours = "(A) red\n(B) blue\n(C) white\n(D) black"
    cases = [
        (f"What is the glove made of?\n{materials}\n{VSTAR_ENDING}", "A", "direct_attributes"),
        (f"What colour is the kite?\n{colours}", "d", "direct_attributes"),
        (f"What colour is the bin?\n{colours}", "B", "direct_attributes"),
        ("Is the dog left or right of the van?\n(A) left\n(B) right", "B", "relative_position"),
    ]
    rows = []
    for index, (text, label, category) in enumerate(cases):
        row = {
            "image": feature(index),
            "text": text,
            "category": category,
            "question_id": str(index),
            "label": label,
        }
        rows.append(row)
    write(folder / "data/test-00000-of-00001.parquet", rows)
    return folder


def zoombench(folder, columns=("query", "response")):
    """Write five questions of ZoomBench, four of them open. `columns` name the question and the answer."""
    cases = [
        ("Which shape is the handle?\nA. round\nB. square\nC. flat\nD. oval", "C"),
        ("How many bolts are there?", "6"),
        ("What vehicle is at the gate?", "truck"),
        ("Which letter is on the cap?", "B"),
        ("How many birds sit on the wire?", "12"),
    ]
    question_column, answer_column = columns
    rows = []
    for index, (question, answer) in enumerate(cases):
        row = {
            "id": str(index),
            question_column: question,
            answer_column: answer,
            "image": feature(index),
            "crop_image": feature(255),
        }
        rows.append(row)
    write(folder / "data/test.parquet", rows)
    return folder


def hrbench(folder, size):
    """Write three questions of HR-Bench in four option orders. Two read the same, about different images."""
    cases = [
        ("What is on the flag?", "single"),
        ("What is on the flag?", "single"),
        ("Who is nearer?", "cross"),
    ]
    texts = ["star", "moon", "sun", "tree"]
    rows = []
    for question, category in cases:
        for cycle in range(4):
            options = {letter: texts[(index - cycle) % 4] for index, letter in enumerate("ABCD")}
            row = {
                "index": len(rows),
                "answer": "ABCD"[cycle],
                "question": question,
                **options,
                "category": category,
                "cycle_category": cycle,
                "image": encoded(len(rows)),
            }
            rows.append(row)
    write(folder / f"hr_bench_{size}.parquet", rows)
    return folder


def mme(folder, question, options):
    """Write five rows of MME-RealWorld in two shards. They ask one question, with the answers A to E."""
    categories = ["Perception/Monitoring"] * 3 + ["Perception/Remote Sensing", "Reasoning/Monitoring"]
    rows = []
    for index, category in enumerate(categories):
        row = {
            "bytes": encoded(index),
            "path": f"{index}.png",
            "index": index,
            "question": question,
            "multi-choice options": options,
            "answer": "ABCDE"[index],
            "category": category,
            "l2-category": "color",
        }
        rows.append(row)
    write(folder / "data/train-00000-of-00002.parquet", rows[:4])
    write(folder / "data/train-00001-of-00002.parquet", rows[4:])
    return folder


def mmstar(folder):
    """Write five questions of MMStar: both layouts of options, "nan" padding, and texts like labels."""
    hint = "Hint: Give the option's letter, e.g., A, B, C, D, at the end."
    cases = [
        (
            "Where?\nOptions: A: The cup is on the shelf., B: The cup is under the shelf., C: nan",
            "B",
        ),
        ("Which is warmer?\nOptions: A: sample B, B: neither, C: sample A., D: both, at first", "A"),
        ("Which part is the root?\nOptions: A: c, B: D, C: b, D: A", "B"),
        (f"{hint}\nQuestion: How large is angle A?\nChoices:\n(A) 30°\n(B) 45°\n(C) 60°\n(D) 90°", "C"),
        ("<image 1> What is this?\nOptions: A: a dog, B: a cat, C: a hen", "A"),
    ]
    categories = [("instance reasoning", "single-instance reasoning")] * 5
    categories[3] = ("math", "geometry")
    rows = []
    for index, (question, answer) in enumerate(cases):
        category, subcategory = categories[index]
        row = {
            "index": index,
            "question": question,
            "image": png(index),
            "answer": answer,
            "category": category,
            "l2_category": subcategory,
            "meta_info": {"source": "made up", "split": "val", "image_path": f"images/{index}.jpg"},
        }
        rows.append(row)
    write(folder / "mmstar.parquet", rows)
    return folder


def write_all(root):
    """Write the paper's six benchmarks under `root`, and return each one's folder by its name."""
    english = ["(A) red", "(B) blue", "(C) grey", "(D) white", "(E) The image does not feature the object."]
    chinese = ["（A）红色", "（B）蓝色", "（C）灰色", "（D）白色", "（E）图像中没有该物体"]
    return {
        "vstar": vstar(root / "vstar"),
        "zoombench": zoombench(root / "zoom"),
        "hrbench-4k": hrbench(root / "hr", "4k"),
        "hrbench-8k": hrbench(root / "hr", "8k"),
        "mme-realworld": mme(root / "en", "What colour is the roof?", english),
        "mme-realworld-cn": mme(root / "cn", "屋顶是什么颜色？", chinese),
    }
