"""Small made-up copies of the benchmarks, with the file names, columns and types of the published ones."""

import base64
import io

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

VSTAR_ENDING = "Answer with the option's letter from the given choices directly."


def png(shade):
    """An image whose red tells which row it belongs to."""
    buffer = io.BytesIO()
    Image.new("RGB", (40, 32), (shade, 0, 0)).save(buffer, "PNG")
    return buffer.getvalue()


def feature(shade):
    return {"bytes": png(shade), "path": None}


def encoded(shade):
    return base64.b64encode(png(shade)).decode()


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)


def vstar(folder):
    cases = [
        (
            "What is the glove made of?\n(A) rubber\n(B) cotton\n(C) kevlar\n(D) leather\n" + VSTAR_ENDING,
            "A",
            0,
        ),
        ("What colour is the kite?\n(A) red\n(B) blue\n(C) white\n(D) black", "d", 0),
        ("What colour is the bin?\n(A) red\n(B) blue\n(C) white\n(D) black", "B", 0),
        ("Is the dog left or right of the van?\n(A) left\n(B) right", "B", 1),
    ]
    kinds = ["direct_attributes", "relative_position"]
    rows = [
        {"image": feature(i), "text": text, "category": kinds[kind], "question_id": str(i), "label": label}
        for i, (text, label, kind) in enumerate(cases)
    ]
    write(folder / "data/test-00000-of-00001.parquet", rows)
    return folder


def zoombench(folder, columns=("query", "response")):
    cases = [
        ("Which shape is the handle?\nA. round\nB. square\nC. flat\nD. oval", "C"),
        ("How many bolts are there?", "6"),
        ("What vehicle is at the gate?", "truck"),
        ("Which letter is on the cap?", "B"),
        ("How many birds sit on the wire?", "12"),
    ]
    rows = [
        {
            "id": str(i),
            **dict(zip(columns, case, strict=True)),
            "image": feature(i),
            "crop_image": feature(255),
        }
        for i, case in enumerate(cases)
    ]
    write(folder / "data/test.parquet", rows)
    return folder


def hrbench(folder, size):
    """Three questions in four option orders. Two of them read the same, but are about different images."""
    cases = [
        ("What is on the flag?", "single"),
        ("What is on the flag?", "single"),
        ("Who is nearer?", "cross"),
    ]
    rows = []
    for question, category in cases:
        for cycle in range(4):
            options = {key: ["star", "moon", "sun", "tree"][(i - cycle) % 4] for i, key in enumerate("ABCD")}
            rows.append(
                {"index": len(rows), "answer": "ABCD"[cycle], "question": question, **options}
                | {"category": category, "cycle_category": cycle, "image": encoded(len(rows))}
            )
    write(folder / f"hr_bench_{size}.parquet", rows)
    return folder


def mme(folder, question, options):
    kinds = ["Perception/Monitoring"] * 3 + ["Perception/Remote Sensing", "Reasoning/Monitoring"]
    rows = [
        {
            "bytes": encoded(i),
            "path": f"{i}.png",
            "index": i,
            "question": question,
            "multi-choice options": options,
        }
        | {"answer": "ABCDE"[i], "category": kind, "l2-category": "color"}
        for i, kind in enumerate(kinds)
    ]
    write(folder / "data/train-00000-of-00002.parquet", rows[:4])
    write(folder / "data/train-00001-of-00002.parquet", rows[4:])
    return folder


def mmstar(folder):
    """Both of its layouts of options, its "nan" padding, and options whose texts look like labels."""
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
    kinds = [("instance reasoning", "single-instance reasoning")] * 5
    kinds[3] = "math", "geometry"
    rows = [
        {"index": i, "question": question, "image": png(i), "answer": answer}
        | {"category": kinds[i][0], "l2_category": kinds[i][1]}
        | {"meta_info": {"source": "made up", "split": "val", "image_path": f"images/{i}.jpg"}}
        for i, (question, answer) in enumerate(cases)
    ]
    write(folder / "mmstar.parquet", rows)
    return folder


def write_all(root):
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
