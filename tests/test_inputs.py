"""The recipes' dataset loaders and JSON config parser."""

import csv
import gzip
import json
import sys
import textwrap

import datasets
import finetune
import pytest
from command_line import parse_arguments
from inputs import check_sequences, load_images, load_texts
from PIL import Image

LINES = ["None", "Un café.", "007", *(f"Line {index}." for index in range(17))]
FILES = {
    "notes [1].txt": "\r\n\r\n".join(LINES) + "\r\n \r\n",
    "rows.CSV": "id,text\n" + "".join(f"1,{line}\n2,\n\n" for line in LINES),
    "semicolons.csv": "ID; Text \n" + "".join(f"1,5;{line}\n" for line in LINES),
    "trailing_comma.csv": "id,text,source\n" + "".join(f"{index},{line},web,\n" for index, line in enumerate(LINES)),
    "trailing_commas_in_header.csv": "id,text,,\n" + "".join(f"1,{line},,\n,,,\n" for line in LINES),
    "some_trailing_commas.csv": "text\n" + "".join(f"{line}{',' * (index % 3)}\n" for index, line in enumerate(LINES)),
    "title.csv": "Stories,\n\nid, text\n" + "".join(f'1, "{line}"\n' for line in LINES),
    "concatenated.csv": "".join(f"id,text\n1,{line}\n" for line in LINES),
    "rows.tsv": "id\ttext\n" + "".join(f"1\t{line}\t\n" for line in LINES),
    "rows.jsonl": "".join(f'{json.dumps({"text": line})}\n\n{{"text": null}}\n' for line in LINES),
    "rows.json": json.dumps([{"text": line} for line in [*LINES, ""]], indent=1),
}
PARAGRAPHS = [
    " ".join(f"Sentence {index} of paragraph {number} continues past the right margin." for index in range(5))
    for number in range(40)
]


@pytest.fixture(autouse=True)
def isolate_dataset_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


def read_texts(path, content=None, **options):
    """Return the training texts followed by the validation texts."""
    if content is not None:
        path.write_text(content, encoding="utf-8")
    return [text for split in load_texts(str(path), "text", (None, None), **options) for text in split["text"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("name", FILES)
def test_loads_each_file_format(name, encoding, tmp_path):
    (tmp_path / name).write_bytes(FILES[name].encode(encoding))
    train, validation = load_texts(str(tmp_path / name), "text", (None, None))
    assert sorted([*train["text"], *validation["text"]]) == sorted(LINES) and len(validation) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"story\nOnce.\nTwice.\n", r"columns \['text'\].*story"),
        ("a.csv", b"1,Once.\n2,text\n3,Twice.\n4,Thrice.\n", r"columns \['text'\].*Once"),
        ("a.csv", b"text,Text\na,b\nc,d\n", "more than one column named 'text'"),
        ("a.csv", b"id,text\n", "no data rows"),
        ("a.csv", b"text\nOnce, he ran.\nTwice, too.\n", "line 2 has 2 field.*header has 1"),
        ("a.csv", b'id,text,source\n1,"a\nb",web\n2,web\n', "line 4 has 2 field.*header has 3"),
        ("a.csv", b"id,text,note\n1,Once.,\n2,Twice, too.,\n", "line 3 has 4 field"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3 has a quoted field that is not closed"),
        ("a.csv", b'id,text\n1,"a\n2,b\n3,"c"\n4,d\n', "line 2 has a quoted field that is not closed"),
        ("a.csv", b'id,text\n1,"a\n2,b\n3,c"\n4,d\n', "line 2 opens a quoted field.*--quoting"),
        ("a.tsv", b'text\n"a\nb\nc"\nd\n', "line 2 opens a quoted field.*--quoting"),
        ("a.tsv", b'id\ttext\n1\t"a ""b"""\n2\t"c\n3\td\n', "line 3 has a quoted field that is not closed"),
        ("a.tsv", b"id\ttext\n1\ta\n2\tb\tc\n", "line 3 has 3 field"),
        ("a.txt", "Un café.\nDeux.".encode("cp1252"), "UTF-8"),
        ("a.txt", b"Only one.\n\n", "1 row"),
        ("a.json", b"", "is empty"),
        ("a.docx", b"", "must have one of the extensions"),
        ("a.jsonl", b'{"text": ["a"]}\n{"text": ["b"]}\n', "must contain strings"),
        ("a.jsonl", b'{"text": "a"}\n{"Text": "b"}\n{"text": "c"}\n', "more than one column named 'text'"),
    ],
)
def test_rejects_invalid_file(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message) as exit_info:
        read_texts(tmp_path / name)
    assert name in str(exit_info.value)


@pytest.mark.parametrize("last_text", ["No quotation mark.", 'The end."', '"Opened again', '"Yes," she said.'])
def test_keeps_literal_quotation_marks_in_tsv(last_text, tmp_path):
    expected = [*LINES[:5], '"Not closed', *LINES[5:], last_text]
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(expected))
    assert sorted(read_texts(tmp_path / "a.tsv", content)) == sorted(expected)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("header", [["text"], ["id", "text"], ["text", "id"]])
@pytest.mark.parametrize(("name", "dialect"), [("a.csv", "excel"), ("a.tsv", "excel-tab")])
def test_reads_spreadsheet_quoting(name, dialect, header, quoting, tmp_path):
    expected = ['"Yes," she said.', "Two\n\nparagraphs", "a\tb, c", '5" nail', "x" * 200_000]
    with (tmp_path / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, header, restval="1", dialect=dialect, quoting=quoting)
        writer.writeheader()
        writer.writerows({"text": text} for text in expected)
    assert sorted(read_texts(tmp_path / name)) == sorted(expected)


def test_escaped_quotation_mark_confirms_multi_line_field(tmp_path):
    assert sorted(read_texts(tmp_path / "a.tsv", 'text\n"a\n""b"" c"\nd\n')) == ['a\n"b" c', "d"]


@pytest.mark.parametrize(("quoting", "expected"), [("rfc4180", ["a\n2,b", "c"]), ("none", ['"a', 'b"', "c"])])
def test_quoting_option_resolves_ambiguity(quoting, expected, tmp_path):
    assert sorted(read_texts(tmp_path / "a.csv", 'id,text\n1,"a\n2,b"\n3,c\n', quoting=quoting)) == expected


@pytest.mark.parametrize("width", [40, 72, 100])
@pytest.mark.parametrize("separator", ["\n\n", "\n"])
def test_unwraps_prose_in_order(separator, width, tmp_path):
    texts = read_texts(tmp_path / "a.txt", separator.join(textwrap.fill(text, width) for text in PARAGRAPHS))
    assert " ".join(texts) == " ".join(PARAGRAPHS) and all(text.endswith(".") for text in texts)
    assert separator == "\n" or texts == PARAGRAPHS


@pytest.mark.parametrize(
    "template", ["This is the complete text number {}.", "an unpunctuated text with the number {}"]
)
def test_keeps_one_text_per_line_in_order(template, tmp_path):
    expected = [template.format(index) for index in range(200)]
    content = "\n".join([*expected[:100], "", *expected[100:]])
    assert read_texts(tmp_path / "a.txt", content) == expected


def test_detects_wrapping_despite_overlong_line(tmp_path):
    expected = [*PARAGRAPHS[:2], f"See https://example.org/{'a' * 100} for details."]
    content = "\n\n".join(textwrap.fill(text, break_long_words=False) for text in expected)
    assert read_texts(tmp_path / "a.txt", content) == expected


def test_text_unit_option_overrides_detection(tmp_path):
    assert read_texts(tmp_path / "a.txt", "a\nb\n\nc\n", text_unit="paragraph") == ["a b", "c"]
    content = "\n\n".join(map(textwrap.fill, PARAGRAPHS))
    assert read_texts(tmp_path / "a.txt", content, text_unit="line") == list(filter(None, content.splitlines()))


def test_parses_files_in_a_directory(tmp_path):
    (tmp_path / "train.csv.gz").write_bytes(gzip.compress(FILES["trailing_comma.csv"].encode()))
    (tmp_path / "test.csv").write_text("text\nHeld out.\n")
    assert read_texts(tmp_path) == [*LINES, "Held out."]
    (tmp_path / "test.csv").write_text("text\nHeld, out.\n")
    with pytest.raises(SystemExit, match="test.csv: line 2 has 2 field"):
        read_texts(tmp_path)


def test_rejects_validation_set_shorter_than_context():
    with pytest.raises(SystemExit, match="validation set is too short.*128 tokens"):
        check_sequences([["a sequence"], []], 128)


@pytest.mark.parametrize("row_template", [None, "{0}.png,{0}\n", "{0}.png,{0},\n"])
def test_loads_image_directory(row_template, tmp_path):
    """Without `row_template`, the subdirectory names are the labels."""
    for split, colors in (("train", ["red", "blue", "green"]), ("test", ["red", "green"])):
        for color in colors:
            directory = tmp_path / split / ("" if row_template else color)
            directory.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (8, 8), color).save(directory / f"{color}.png")
        if row_template:
            (directory / "metadata.csv").write_text("file_name,label\n" + "".join(map(row_template.format, colors)))
    splits, classes = load_images(str(tmp_path))
    assert classes == ["blue", "green", "red"] and list(map(len, splits)) == [3, 2]
    for row in (row for split in splits for row in split):
        assert row["img"].getpixel((0, 0)) == Image.new("RGB", (1, 1), classes[row["label"]]).getpixel((0, 0))


@pytest.fixture
def parse_flags(tmp_path, monkeypatch):
    def parse_flags(*flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["finetune.py", *flags])
        return parse_arguments(finetune.RecipeArguments, finetune.METHODS, "method")

    return parse_flags


def test_json_config_matches_flags(parse_flags, tmp_path):
    config = {"dataset_name": "a.txt", "method": "full", "save_only_model": "false", "logging_first_step": True}
    config |= {"context": "64", "adam_epsilon": "1e-6", "max_steps": -1, "text_column": 2024, "quoting": "none"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    recipe, args = parse_flags("config.json")
    assert args.save_only_model is False and args.logging_first_step is True
    assert (recipe.context, recipe.text_column, args.adam_epsilon, args.learning_rate) == (64, "2024", 1e-6, 2e-5)
    expected_recipe, expected_args = parse_flags(*(f"--{key}={value}" for key, value in config.items()))
    assert recipe == expected_recipe and args.to_dict() == expected_args.to_dict()


def test_json_config_accepts_structured_values(parse_flags, tmp_path):
    config = {"dataset_name": "a.txt", "max_eval_samples": None, "label_names": ["a", "b"], "report_to": []}
    config |= {"lr_scheduler_kwargs": {"min_lr": 1e-6}, "resume_from_checkpoint": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    recipe, args = parse_flags("config.json")
    assert recipe.max_eval_samples is None and args.label_names == ["a", "b"] and args.report_to == []
    assert args.lr_scheduler_kwargs == {"min_lr": 1e-6} and args.resume_from_checkpoint is True


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('"save_only_model": "never"', "save_only_model.*never"),
        ('"context": 1.5', "context.*1.5"),
        ('"context": true', "context.*true"),
        ('"context": null', "context must be of type int"),
        ('"context": [8]', "context must be of type int"),
        ('"learning_rate": NaN', "learning_rate must be finite"),
        ('"method": "partial"', "method.*partial"),
        ('"quoting": "all"', "quoting.*all"),
        ('"learning_rat": 1', "unknown key 'learning_rat'. Did you mean 'learning_rate'"),
        ('"seed": 1, "seed": 2', "duplicate key 'seed'"),
        ('"seed": 1 "context": 8', "line 1 column"),
    ],
)
def test_rejects_invalid_json_config(entry, message, parse_flags, tmp_path):
    (tmp_path / "config.json").write_text(f'{{"dataset_name": "a.txt", {entry}}}')
    with pytest.raises(SystemExit, match=f"config.json: .*{message}"):
        parse_flags("config.json")


def test_abbreviated_preset_flag_selects_its_defaults(parse_flags):
    recipe, args = parse_flags("--dataset_name", "a.txt", "--meth", "full")
    assert (recipe.method, args.learning_rate) == ("full", 2e-5)
