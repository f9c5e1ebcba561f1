"""Files come out as a person sees them, and bad ones get an error that names the cause."""

import io
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from firstword import LLM, RequestError, SamplingParams
from firstword.images.decoding import ImageFile
from firstword.images.sources import MAX_FILE_BYTES, MAX_IMAGES, GivenImage
from firstword.worker.resources import Resources
from support import vision
from support.checkpoints import copy_of, edit_json
from support.vision import data_url, in_base64, noise, saved, user

PICTURE = noise(48, 32)
SCORED = SamplingParams(max_tokens=1, temperature=0, logprobs=3)


def seen(source):
    return np.asarray(ImageFile.read(GivenImage(source, "here"), opens_paths=False).pixels(), int)


@pytest.fixture(scope="module")
def llm(seeing):
    with LLM(seeing("idefics3")) as llm:
        yield llm


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "MPO"])
def test_every_format(kind):
    assert np.abs(seen(saved(PICTURE, kind, quality=100)) - np.asarray(PICTURE)).mean() < 12


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_photo_is_as_upright_as_pillow_makes_it(kind, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(PICTURE, kind, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape[:2] == ((48, 32) if orientation > 4 else (32, 48))
    for source in data, Image.open(io.BytesIO(data)):
        assert np.array_equal(seen(source), expected)


def test_faulty_exif_data_spoils_no_photo():
    turned = struct.pack("<HHIHH", ExifTags.Base.Orientation, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    assert seen(saved(PICTURE, "JPEG", exif=exif)).shape == (48, 32, 3)
    assert seen(saved(PICTURE, "PNG", exif=b"Exif\0\0nonsense")).shape == (32, 48, 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_is_white(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    assert seen(saved(image.convert(mode))).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize(("dtype", "step"), [(np.uint8, 1), (np.uint16, 257)])
def test_a_pngs_transparent_grey_is_white(dtype, step):
    image = Image.fromarray(np.array([[16 * step, 32 * step]], dtype))
    assert seen(saved(image, transparency=16 * step)).tolist() == [[[255] * 3, [32] * 3]]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.array([[0, 128, 255]], np.uint8), "PNG"),
        (np.array([[0, 128 * 257, 65535]], np.uint16), "PNG"),
        (np.array([[0, 128 * 257, 65535]], ">u2"), "TIFF"),
        (np.array([[0, 128 * 257, 65535]], np.int32), "TIFF"),
        (np.array([[0, 0.502, 1.02]], np.float32), "TIFF"),
    ],
)
def test_grey_of_any_depth(values, kind):
    assert seen(saved(Image.fromarray(values), kind)).tolist() == [[[x] * 3 for x in (0, 128, 255)]]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("profile", [None, b"damaged", "sRGB"])
def test_cmyk_even_with_a_profile_that_does_not_fit(kind, profile):
    if profile == "sRGB":
        profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    data = saved(PICTURE.convert("CMYK"), kind, quality=100, icc_profile=profile)
    assert np.abs(seen(data) - np.asarray(PICTURE)).mean() < 2


def test_a_phones_largest_photo_is_decoded_at_half_its_size():
    data = saved(Image.new("L", (16320, 12240), 90), "JPEG")
    image = ImageFile.read(GivenImage(data, "here"), opens_paths=False).pixels()
    assert image.size == (8160, 6120) and image.getpixel((5, 5)) == (90, 90, 90)


def chunk(kind, contents):
    checksum = zlib.crc32(kind + contents)
    return struct.pack(">I", len(contents)) + kind + contents + struct.pack(">I", checksum)


def png_with_a_huge_note():
    data, note = saved(PICTURE), chunk(b"zTXt", b"note\0\0" + zlib.compress(b"x" * (2 << 20)))
    return data[:33] + note + data[33:]


def png_that_claims(width, height):
    data, header = saved(PICTURE), struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:8] + chunk(b"IHDR", header) + data[33:]


def jpeg_that_claims(width, height, progressive=False):
    data = saved(PICTURE, "JPEG", progressive=progressive)
    at = data.index(b"\xff\xc2" if progressive else b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


BAD = {
    "cut PNG": (saved(PICTURE)[:-900], "damaged.*truncated"),
    "cut JPEG": (saved(PICTURE, "JPEG")[:-300], "damaged.*truncated"),
    "JPEG without its end": (saved(PICTURE, "JPEG", progressive=True)[:-2], "truncated"),
    "huge note": (png_with_a_huge_note(), "too large.*without metadata"),
    "start of a JPEG": (b"\xff\xd8\xff\xe0", "damaged"),
    "empty": (b"", "no image"),
    "text": (b"hello", "no image"),
    "PostScript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "no image"),
    "PDF": (b"%PDF-1.7\n", "is PDF"),
    "SVG": (b'<?xml version="1.0"?><svg/>', "is SVG"),
    "HEIC": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is HEIC"),
    "large PNG": (png_that_claims(9000, 9000), "9,000 by 9,000"),
    "larger PNG": (png_that_claims(10_000, 10_000), "Scale it down"),
    "huge PNG": (png_that_claims(60_000, 60_000), "Scale it down"),
    "huge JPEG": (jpeg_that_claims(60_000, 60_000), "60,000 by 60,000"),
    "thin": (png_that_claims(60_000_000, 1), "65,535 a side"),
    "progressive": (jpeg_that_claims(9000, 9000, progressive=True), "64,000,000 in all"),
    "heavy": (bytes(MAX_FILE_BYTES + 1), "48 MiB"),
    "no pixels": (Image.new("RGB", (0, 4)), "0 by 4"),
    "URL": ("https://example.invalid/cat.png", "fetches none"),
    "missing": ("no/such/file.png", "No such file"),
    "bad base64": ("data:image/png;base64,???", "not valid base64"),
    "number": (3, "has no data"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_image_costs_only_its_request(llm, case):
    source, words = BAD[case]
    with pytest.raises(RequestError, match=words):
        llm.chat([{"role": "user", "content": "see", "images": [source]}], SCORED)
    assert llm.chat([user(PICTURE)], SCORED).token_ids


def test_every_way_to_give_an_image_gives_the_same_answer(llm, tmp_path):
    data = saved(PICTURE)
    (path := tmp_path / "a picture").write_bytes(data)
    text, lines = (
        {"type": "text", "text": "what"},
        "\r\n".join([in_base64(data)[:76], in_base64(data)[76:]]),
    )
    parts = [
        *({"type": "image", "image": x} for x in (data, path, str(path), lines, Image.open(path))),
        {"type": "image", "path": str(path)},
        {"type": "image_url", "image_url": data_url(data)},
        {"type": "image_url", "image_url": {"url": data_url(data), "detail": "high"}},
        {"type": "image", "source": {"type": "base64", "data": in_base64(data)}},
    ]
    chats = [[{"role": "user", "content": [part, text]}] for part in parts]
    chats.append([{"role": "user", "content": "what", "images": [path]}])
    expected = llm.chat([user(PICTURE, "what")], SCORED).logprobs
    assert [result.logprobs for result in llm.generate(chats, SCORED)] == [expected] * len(chats)


def test_a_pillow_image_may_change_once_it_has_been_given(llm):
    image = noise(48, 32, seed=3)
    expected = llm.chat([user(image.copy(), "a")], SCORED).logprobs
    pieces = llm.stream([user(image, "a")], replace(SCORED, cache_salt="own"))
    image.paste("black", (0, 0, 48, 32))
    assert list(pieces)[-1].result.logprobs == expected


@pytest.mark.parametrize(
    ("family", "row", "usual", "low", "bounded"),
    [
        ("idefics3", "<image>", 112, 16, 48),
        ("gemma3", "<image_soft_token>", 64, 64, 64),
        ("gemma4", "<|image|>", 55, 55, 50),
        ("qwen3_vl", "<|image_pad|>", 98, 98, 50),
    ],
)
def test_detail_and_the_option_bound_an_images_tokens(family, row, usual, low, bounded, seeing):
    def count(llm, image=noise(600, 300), **fields):  # noqa: B008
        ids = llm.chat([user(image, **fields)], SamplingParams(max_tokens=0)).prompt_token_ids
        return ids.count(vision.tokenizer().token_to_id(row))

    with LLM(seeing(family)) as llm:
        assert (count(llm), count(llm, detail="low")) == (usual, low)
    with LLM(seeing(family), image_tokens=50) as llm:
        assert count(llm) == bounded
        for size in (5000, 1), (1, 5000), (3, 2), (301, 299):
            assert 0 < count(llm, noise(*size)) <= max(50, bounded)


def test_chats_that_cannot_be_answered(llm, tiny_llama):
    system = {"role": "system", "content": user(PICTURE)["content"]}
    cases = [
        ([user(*[PICTURE] * (MAX_IMAGES + 1))], "100 images"),
        ([user(*[PICTURE] * 20)], "maximum context length"),
        ([system, user("a")], "only the user's messages"),
        ([user(PICTURE, detail="lowest")], "auto, low or high"),
    ]
    for chat, words in cases:
        with pytest.raises(RequestError, match=words):
            llm.chat(chat, SCORED)
    with LLM(tiny_llama) as blind, pytest.raises(RequestError, match="reads only text"):
        blind.chat([user(PICTURE)], SCORED)


def test_text_that_spells_an_images_tokens_stays_text(llm):
    row = vision.tokenizer().token_to_id("<image>")
    plain, spelled = (
        llm.chat([user(PICTURE, x)], SCORED).prompt_token_ids for x in ("a", "<image>")
    )
    assert spelled.count(row) == plain.count(row) and len(spelled) > len(plain)


_ONLY_PARTS = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


@pytest.mark.parametrize(
    "template", [_ONLY_PARTS, "{% for m in messages %}{{ '' + m.content }}{% endfor %}"]
)
def test_templates_that_take_only_parts_or_only_text(template, seeing, tmp_path):
    (tmp_path / "template").write_text(template)
    chat = [{"role": "user", "content": "abc"}, {"role": "assistant", "content": "def"}]
    with LLM(seeing("idefics3"), chat_template=tmp_path / "template", image_tokens=16) as llm:
        ids = llm.chat([*chat, user("g", PICTURE, "h")], SCORED).prompt_token_ids
    edge = "<fake_token_around_image>"
    text = vision.tokenizer().decode(ids, skip_special_tokens=False).strip()
    assert text == f"abcdefg{edge}<global-img>{'<image>' * 16}{edge}h"


def test_the_tower_is_loaded_by_the_first_image_and_its_faults_spare_text(seeing, tmp_path):
    folder = copy_of(seeing("gemma3"), tmp_path)
    edit_json(folder / "config.json", vision_config={"hidden_size": 12, "image_size": 256})
    with LLM(folder) as llm:
        with pytest.raises(RequestError, match=r"cannot read images.*shape"):
            llm.chat([user(PICTURE)], SCORED)
        assert llm.chat([user("a")], SCORED).token_ids


def test_the_default_pool_leaves_room_for_the_tower(seeing, tmp_path, monkeypatch):
    blind = copy_of(seeing("qwen3_vl"), tmp_path)
    edit_json(blind / "config.json", drop=["vision_config"])
    monkeypatch.setattr(Resources, "unclaimed_bytes", lambda *_: 1 << 30)
    sizes = []
    for folder in blind, seeing("qwen3_vl"):
        with LLM(folder) as llm:
            sizes.append(llm._service.setup.groups[0].nbytes)
    assert sizes[0] - sizes[1] > 190 << 20
    with LLM(seeing("qwen3_vl")) as llm:
        monkeypatch.setattr(Resources, "unclaimed_bytes", lambda *_: 1000)
        with pytest.raises(RequestError, match="Lower --image-tokens or --kv-memory"):
            llm.chat([user(PICTURE)], SCORED)
