"""Folders of pictures and of sound."""

import numpy as np
import pytest
import soundfile
from PIL import Image
from raw import repositories as made

import hotlap
from hotlap.backends.request import DeviceRequest
from hotlap.model.raw.pictures import read_picture
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.raw.sound import read_sound
from hotlap.sources.kinds import open_source
from hotlap.sources.source import InputRequest

FILES = ["Cat/2.png", "Cat/10.PNG", "dog/a/1.bmp", "dog/b.webp"]


@pytest.fixture
def album(tmp_path):
    for seed, name in enumerate(FILES):
        (tmp_path / "album" / name).parent.mkdir(parents=True, exist_ok=True)
        made.picture(seed, (40 + 9 * seed, 50)).save(tmp_path / "album" / name, lossless=True)
    for litter in (".DS_Store", "Cat/._2.png", "Cat/Thumbs.db", "README.md"):
        (tmp_path / "album" / litter).write_text("x")
    return tmp_path / "album"


def by_transformers(folder, processor, auto, items, **options):
    import torch
    import transformers

    model = getattr(transformers, auto).from_pretrained(folder)
    with torch.no_grad():
        return [model(**processor(item, return_tensors="pt", **options)).logits.numpy() for item in items]


def test_a_folder_of_pictures_runs_in_order(viewer, album, tmp_path, caplog):
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(viewer, backend="pil")
    pictures = [Image.open(album / name) for name in FILES]
    expected = np.concatenate(by_transformers(viewer, processor, "AutoModelForImageClassification", pictures))
    plan = hotlap.load(viewer).save(tmp_path / "m.lap")
    arrays = made.run(plan, album, tmp_path / "o.npz", "--batch", 3)
    assert arrays["samples/files"].tolist() == FILES and "README.md" in caplog.text
    assert arrays["logits"] == pytest.approx(expected, abs=1e-5)
    (album / "list.csv").write_text("label,file_name\n" + "".join(f"x,{name}\n" for name in FILES))
    assert made.run(plan, album / "list.csv", tmp_path / "o.npz")["logits"] == pytest.approx(expected, abs=1e-5)
    model = hotlap.load(plan)
    assert model(**model.preprocess([album / FILES[0], *pictures[1:]])) == pytest.approx(expected, abs=1e-5)


def test_subfolders_are_labels_only_if_asked(viewer, album):
    source = open_source(viewer).fetched(DeviceRequest())
    assert source.read_calls(InputRequest(album)).labels is None
    labels = source.read_calls(InputRequest(album, labels="subfolders")).labels
    assert (labels.by_call, labels.classes) == ([["Cat"], ["Cat"], ["dog"], ["dog"]], ["cat", "dog"])
    made.picture(0).save(album / "loose.png")
    with pytest.raises(hotlap.InputError, match=r"loose\.png has no label"):
        hotlap.tune(viewer, album, max_drop=1)


@pytest.mark.parametrize("name", ["cut.jpg", "empty.png", "photo.heic", "strip.png"])
def test_a_picture_that_cannot_be_decoded_is_named(viewer, album, tmp_path, name):
    made.picture(0, (1000, 2) if name == "strip.png" else (300, 300)).save(album / name, "JPEG")
    keep = {"cut.jpg": slice(1500), "empty.png": slice(0), "photo.heic": slice(4, None), "strip.png": slice(None)}
    (album / name).write_bytes((album / name).read_bytes()[keep[name]])
    assert name in made.command("run", viewer, "--samples", album, "-o", tmp_path / "o.npz", status=2)["failure"]


def test_a_picture_is_read_as_a_viewer_shows_it(tmp_path):
    def saved(picture, **options):
        picture.save(tmp_path / "p.png", **options)
        return np.asarray(read_picture("p", tmp_path / "p.png"))

    colour, exif = made.picture(0), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(saved(colour.transpose(Image.Transpose.ROTATE_90), exif=exif), colour)
    assert np.array_equal(saved(colour.convert("RGBA")), colour)
    assert (saved(Image.new("RGBA", (4, 4))) == 255).all()
    grey = colour.convert("L")
    for form in (grey, grey.convert("LA"), grey.convert("P"), Image.fromarray(np.asarray(grey, np.uint16) * 257)):
        assert np.array_equal(saved(form), grey.convert("RGB"))


def test_too_many_pictures_are_refused_early_or_sampled(viewer, tmp_path, monkeypatch):
    for seed in range(100):
        made.picture(seed).save(tmp_path / f"{seed}.png")
    source, size = open_source(viewer).fetched(DeviceRequest()), 3 * 32 * 32 * 4
    monkeypatch.setattr("hotlap.model.sample_files.MAX_BYTES", 90 * size)
    with pytest.raises(hotlap.InputError, match="once decoded"):
        source.read_calls(InputRequest(tmp_path, whole=True))
    monkeypatch.setattr("hotlap.model.raw.samples._ENOUGH_BYTES", 9 * size)
    assert source.read_calls(InputRequest(tmp_path)).notes == ["Read 10 of the 100 samples, picked at random."]


@pytest.mark.parametrize("name", ["pipeline", "AutoImageProcessor", "os.system", "OneFormerImageProcessorPil", None])
def test_a_plan_can_name_only_a_plain_processor(name):
    with pytest.raises(hotlap.InputError, match="preprocessing cannot be used"):
        Preprocessing("pictures", {"processor": name, "arguments": {}}).encode  # noqa: B018


def test_a_folder_of_sound(listener, tmp_path):
    import transformers

    waves, folder = [made.tone(0.3, 16000), made.tone(0.45, 16000, 500)], tmp_path / "clips"
    folder.mkdir()
    for at, wave in enumerate(waves):
        soundfile.write(folder / f"{at}.wav", wave, 16000, "FLOAT")
    processor = transformers.AutoFeatureExtractor.from_pretrained(listener)
    expected = by_transformers(listener, processor, "AutoModelForCTC", waves, sampling_rate=16000)
    arrays = made.run(listener, folder, tmp_path / "o.npz")
    assert all(arrays[f"logits/{at}"] == pytest.approx(expected[at], abs=1e-4) for at in range(2))
    failing = ["run", listener, "--samples", folder, "-o", tmp_path / "o.npz"]
    assert "padding would change its answers" in made.command(*failing, "--batch", 2, status=2)["failure"]
    for wave, cause in ((waves[0][:5], "cannot run"), (waves[0][:0], "no sound"), (np.zeros(121_000), "limit is 120")):
        soundfile.write(folder / "odd.wav", wave, 1000 if len(wave) > 5 else 16000)
        failure = made.command(*failing, status=2)["failure"]
        assert "odd.wav" in failure and cause in failure
    (folder / "odd.wav").write_text("not sound")
    assert "odd.wav cannot be read" in made.command(*failing, status=2)["failure"]


@pytest.mark.parametrize(("name", "rate", "kind"), [("a.wav", 44100, "PCM_24"), ("a.flac", 8000, "PCM_16")])
def test_stereo_at_another_rate_is_the_same_sound(tmp_path, name, rate, kind):
    wave = made.tone(0.5, rate)
    soundfile.write(tmp_path / name, np.stack([1.5 * wave, 0.5 * wave], 1), rate, kind)
    assert read_sound(name, tmp_path / name, 16000) == pytest.approx(made.tone(0.5, 16000), abs=1e-3)


def test_a_picture_of_32_bit_integers_is_refused(tmp_path):
    Image.fromarray(np.full((8, 8), 200, np.int32)).save(tmp_path / "p.tif")
    with pytest.raises(hotlap.InputError, match="32-bit pixels"):
        read_picture("p", tmp_path / "p.tif")


def test_preprocess_takes_a_pictures_bytes(viewer, tmp_path):
    made.picture(0).save(path := tmp_path / "p.png")
    model = hotlap.load(viewer)
    for given in (path.read_bytes(), [path.read_bytes()]):
        assert np.array_equal(model.preprocess(given)["pixel_values"], model.preprocess(path)["pixel_values"])


def test_sound_that_is_cut_off_is_refused_but_streamed_sound_is_read(tmp_path):
    soundfile.write(path := tmp_path / "s.wav", made.tone(0.5, 16000), 16000, "PCM_16")
    whole = path.read_bytes()
    path.write_bytes(whole[:3000])
    with pytest.raises(hotlap.InputError, match="is cut off"):
        read_sound("s", path, 16000)
    for unset in (0x7FFFF000, 0xFFFFFFFF):
        path.write_bytes(whole[:40] + unset.to_bytes(4, "little") + whole[44:])
        assert len(read_sound("s", path, 16000)) == 8000
