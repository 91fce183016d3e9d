"""The data that the pretrained models' samples in tests/stored/1/pretrained were made from, byte for byte.

Both tables hold what format 1 read without asking, and later formats do not.
"""

TEXT = """
extends: text
epochs: 3
batch_size: 6
data: {manifest: texts.csv, verdicts: reviewed.csv}
encoder: {name: model}
optimizer: {lr: 1e-2, weight_decay: 0.5}
"""

PICTURES = """
extends: images
epochs: 3
batch_size: 6
data: {manifest: pictures.csv, holdout: none, val_share: 0.25, test_share: 0.25}
inputs: {size: 32, shift: 2}
encoder: {name: test_resnet, pretrained: false, options: {channels: [4, 4, 4, 4], stem_width: 4}}
optimizer: {lr: 1e-2, weight_decay: 0.5}
"""


def write_pretrained_inputs(folder):
    lines = ["id,query,reference,label,score,negative"]
    for row in range(48):
        words = " ".join(f"w{(row * step) % 20}" for step in range(1, 12))
        label = "NA" if row < 20 else f"topic{row // 2}"
        lines.append(f"{row:03d},W{row % 7} w{row // 7} {words},w{row // 7} w{row % 7},{label},{row % 2},w19")
    (folder / "texts.csv").write_text("\n".join(lines))

    lines = ["id,query,reference,easting,northing"]
    for row in range(32):
        for name, seed in ((f"photo{row}", row), (f"product{row // 2}", row // 2 * 2)):
            levels = ((seed * 370 + place * place * (seed + 3)) % 4096 for place in range(24 * 8))
            pixels = b"".join(level.to_bytes(2) for level in levels)
            (folder / f"{name}.pgm").write_bytes(b"P5 24 8 65535\n" + pixels)
        lines.append(f"{row:03d},photo{row}.pgm,product{row // 2}.pgm,{row},0")
    (folder / "pictures.csv").write_text("\n".join(lines))

    (folder / "corpus.csv").write_text("_id,title,text\na,w1 w2,w3 w9\nb,w4,w5 w11\n")
    (folder / "reviewed.csv").write_text("anchor_id,candidate_id,verdict\n000,047,positive\n001,022,positive\n")
    (folder / "text.yaml").write_text(TEXT)
    (folder / "pictures.yaml").write_text(PICTURES)
    (folder / "sweep.yaml").write_text("recipe: pictures.yaml\nset: {epochs: 2}\nspace: {seed: {grid: [1]}}\n")
