"""Text tables and workbooks, as people and instruments save them."""

import re
import zipfile
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import ppfusion as ppf
from ppfusion.io.exporting import export_results
from ppfusion.io.tables import delimited

VALUES = np.random.default_rng(0).random((4, 12)).round(4)
AXIS = np.arange(400.5, 412)
TABLE = pd.DataFrame(VALUES, pd.Index(list("abcd"), name="sample"), AXIS)
WIDE = TABLE.to_csv(lineterminator="\n")
TALL = TABLE.T.rename_axis("wavelength").to_csv(lineterminator="\n")
PAIR = "".join(f"{x}\t{y}\n" for x, y in zip(AXIS, VALUES[0]))


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, name="table.csv", encoding="utf-8", **options):
        (tmp_path / name).write_text(text, encoding=encoding, newline="")
        return ppf.read(tmp_path / name, **options)

    return write_and_read


def join_rows(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def assert_spectra_equal(y, values=VALUES, axis=AXIS):
    np.testing.assert_array_equal(y, values, strict=True)
    np.testing.assert_array_equal(y[y.dims[-1]], axis)


@pytest.mark.parametrize("text", [WIDE, TALL], ids=["wide", "tall"])
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", "   "),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace("\n", ",\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", " ").replace(".", ","),
        lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
        lambda text: "Run 7, second try\nGain,2\n\n" + text.replace("\n", "\n\n", 2) + "\n\n",
        lambda text: text + "\nMeasured on Monday\nTemperature,25\n# end\n",
        lambda text: text.replace("\n", "\n# a comment\n", 3),
        lambda text: text.replace("400.5", "\uff14\uff10\uff10\uff0e\uff15"),
        lambda text: "Group" + ",first" * text.split("\n")[0].count(",") + "\n" + text,
    ],
)
def test_variants_of_a_table_read_equal(read_text, text, change):
    y = read_text(change(text))
    assert_spectra_equal(y)
    assert y[y.dims[0]].values.tolist() == list("abcd")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@given(label=st.text("µ°éßÅ±²–€%#()/abc 12", min_size=1, max_size=12).map("x".join))  # noqa: RUF001
def test_labels_survive_excel_encodings(tmp_path_factory, encoding, label):
    path = tmp_path_factory.mktemp("encoding") / "table.csv"
    path.write_text(WIDE.replace("\nb,", f"\nb{label}b,"), encoding=encoding)
    assert ppf.read(path)["sample"].values[1] == f"b{label}b"


@pytest.mark.parametrize("suffix", [".dpt", ".asc", ".xy", ".prn", ".dat", ".TXT"])
def test_instrument_suffixes_are_text(read_text, suffix):
    assert_spectra_equal(read_text(PAIR, f"scan{suffix}"), VALUES[0])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1 234,5", 1234.5),
        ("1\u00a0234,5", 1234.5),
        ("1.234,5", 1234.5),
        ("(2,5)", -2.5),
        ("2,5-", -2.5),
        ("\u22122,5", -2.5),
        ("#N/A", np.nan),
        ("", np.nan),
    ],
)
def test_number_spellings(read_text, cell, expected):
    text = WIDE.replace(str(VALUES[1, 3]), "X").replace(",", ";").replace(".", ",")
    np.testing.assert_equal(read_text(text.replace("X", cell)).values[1, 3], expected)


def test_units_row_gives_units(read_text):
    y = read_text(TALL.replace("\n", "\nnm,counts,counts,counts,counts\n", 1))
    assert_spectra_equal(y)
    assert (y["wavelength"].units, y.units, y["channel"].values[0]) == ("nm", "counts", "a")
    assert_spectra_equal(read_text(TALL.replace("\n", "\n-,-,-,-,-\n", 1)))
    assert_spectra_equal(read_text(WIDE.replace("\n", "\n" + ",a.u." * 12 + "\n", 1)))


def test_axis_in_the_last_column_is_found_by_its_name(read_text):
    text = pd.DataFrame(VALUES.T, columns=list("abcd")).assign(wavelength=AXIS).to_csv(index=False)
    assert_spectra_equal(read_text(text))
    with pytest.raises(ValueError, match="last column"):
        read_text(text.replace("wavelength", "e"))


def test_sparse_first_and_last_rows_are_data(read_text):
    table = TABLE.copy()
    table.iloc[0, 1:] = table.iloc[-1, 1:] = table.iloc[1, 5] = np.nan
    assert_spectra_equal(read_text(table.to_csv()), table.values)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WIDE.replace(str(VALUES[1, 3]), "oops"), "line 3 contains 'oops'"),
        (WIDE.replace(str(VALUES[3, 11]), "#DIV/0!"), "line 5 contains '#DIV/0!'"),
        (WIDE + "Total" + ",1" * 12, "summary"),
        (WIDE.replace("400.5", "n/a"), "gap"),
        (WIDE.replace("403.5", "dose"), "labels or data"),
        (WIDE.replace(f",{VALUES[1, 3]}", ""), "line 3 has 12 cells"),
        (WIDE[: WIDE.index("d,") + 15], "line 5 has 3 cells"),
        (WIDE + "Temperature,25" + "," * 11, "line 6 may be a note or data"),
        (WIDE.partition("\n")[0], "no rows of data"),
        (PAIR + "412.5", "line 13 has 1 cells"),
        (PAIR.replace("405.5", "error\tcode\n405.5"), "line 6 contains 'error'"),
        ("nm\tcounts\nabout " + PAIR, "line 2 contains 'about 400.5'"),
        (WIDE.replace("\nc,", '\n"c,'), "line 4 has an unmatched quote"),
        (TABLE.T.assign(b=[f"{v}%" for v in VALUES[1]]).to_csv(), "Remove the units"),
        ("1,234\t5,678\n2,345\t6,789\n", "decimals or thousands"),
        ("class,400,500\n" + "a,0.1,0.3\nb,0.5,0.2\n" * 3, "--header"),
        (TABLE.reset_index(drop=True).to_csv(header=False), "--index"),
        ("".join(f"{400 + n}\t{n % 7 / 7:.4f}\n" for n in range(30))[:-3], "truncated"),
        ("sample,a,b\n", "no rows of numbers"),
    ],
)
def test_damaged_or_ambiguous_table_raises(read_text, text, cause):
    with pytest.raises(ValueError, match=rf"table\.csv.*{cause}"):
        read_text(text)


def test_gaps_keep_their_positions(read_text):
    np.testing.assert_array_equal(read_text('1.5\n""\n0.5\n'), [1.5, np.nan, 0.5])
    np.testing.assert_array_equal(read_text("a,,1,2\nb,3,1,2\n"), [[np.nan, 1, 2], [3, 1, 2]])


def test_options_override_the_layout(read_text):
    assert read_text(WIDE, spectra="columns").shape == (12, 4)
    assert read_text(PAIR, index=False).shape == (12, 2)
    assert read_text("1,2,3\n5,4,9\n7,8,2\n", header=True)["bin"].values.tolist() == [1, 2, 3]
    assert read_text("1,234\t5,678\n2,345\t6,789\n", decimal=",").values[0, 0] == 1.234


def build_column_pairs(axes):
    lines = [
        [cell for name in "abcd" for cell in (name, "")] + [""],
        ["Wavelength (nm)", "Abs"] * 4 + [""],
    ]
    for index in range(12):
        pairs = [
            (axis[index], y[index]) if index < len(axis) else ("", "")
            for axis, y in zip(axes, VALUES)
        ]
        lines.append([cell for pair in pairs for cell in pair] + [""])
    return join_rows(lines) + "\na,\nCollection Time: 5/10/2018\nStart (nm), 800.0\n"


def test_column_pairs_are_one_spectrum_each(read_text):
    y = read_text(build_column_pairs([AXIS] * 4))
    assert_spectra_equal(y)
    assert (y.dims, y["Wavelength"].units, y.units) == (("channel", "Wavelength"), "nm", "Abs")
    assert y["channel"].values.tolist() == list("abcd")


def test_column_pairs_on_different_axes_need_a_variable(read_text):
    text = build_column_pairs([AXIS[:8], AXIS, AXIS + 100, AXIS])
    with pytest.raises(ValueError, match="--variable"):
        read_text(text)
    assert_spectra_equal(read_text(text, variable="d"), VALUES[[1, 3]])


@pytest.mark.parametrize("header", ["", "#X\t\t#Y\t\t#Wave\t\t#Intensity\n"])
def test_one_line_for_each_value(read_text, header):
    rows = [(n % 2, n // 2, x, y) for n in range(4) for x, y in zip(AXIS[::-1], VALUES[n])]
    y = read_text(header + join_rows(rows, "\t"))
    assert_spectra_equal(y, axis=AXIS[::-1])
    assert y["Y" if header else "y"].values.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("order", ["sample", "nm"])
def test_tidy_table_is_pivoted(read_text, order):
    tidy = TABLE.rename_axis(columns="nm").stack().rename("value").sort_index(level=order)
    y = read_text(tidy.to_csv())
    assert_spectra_equal(y)
    assert y["channel"].values.tolist() == list("abcd")


@pytest.mark.parametrize("notes", ["\n", "\n[Header]\nTitle = {name}\nSize = 12\n[Data]\n"])
def test_spectra_below_one_another(read_text, notes):
    parts = [
        notes.format(name=name) + join_rows(zip(AXIS, y), "\t") for name, y in zip("abcd", VALUES)
    ]
    assert_spectra_equal(read_text("".join(parts)))


def test_map_positions_are_coordinates_and_reach_the_results(read_text, tmp_path):
    rows = [["", "", *AXIS], *([n // 2, 5.5 + n % 2, *y] for n, y in enumerate(VALUES))]
    y = read_text("#Hole (µm)=\t100\n" + join_rows(rows, "\t"), encoding="cp1252")
    assert_spectra_equal(y)
    export_results(
        xr.Dataset({"mixing": y[:, :2].drop_vars("bin").rename(bin="source")}), y, tmp_path
    )
    assert pd.read_csv(tmp_path / "mixing.csv")["y"].tolist() == [5.5, 6.5, 5.5, 6.5]


def test_metadata_columns_after_the_spectra(read_text):
    rows = [[*range(12), "run"], ["continuous"] * 13, [""] * 12 + ["meta"]]
    y = read_text(join_rows([*rows, *([*values, 7] for values in np.tile(VALUES, (4, 1)))]))
    assert_spectra_equal(y, np.tile(VALUES, (4, 1)), np.arange(12))
    assert (y["run"] == 7).all()


def test_numbers_in_a_preamble_are_notes(read_text):
    assert_spectra_equal(read_text("PE FL\n-1\n405\t350\nNM\n#HDR\n181\n#DATA\n" + PAIR), VALUES[0])


def test_one_file_for_each_spectrum(tmp_path):
    for name, row in zip((1, 2, 10, 11), VALUES):
        axis = pd.Index(AXIS + 1e-4 * name, name="nm")
        pd.Series(row, axis, name="counts").to_csv(tmp_path / f"s{name}.csv")
    y = ppf.read(tmp_path / "s*.csv")
    assert_spectra_equal(y, axis=AXIS + 1e-4)
    assert y.dims == ("channel", "nm")
    pd.Series(VALUES[0], AXIS + 0.3).to_csv(tmp_path / "s12.csv")
    with pytest.raises(ValueError, match=r"s1\.csv and s12\.csv differ"):
        ppf.read(tmp_path / "s*.csv")


@pytest.mark.parametrize("shape", [(5, 6000), (3000, 6), (40, 600)])
@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (";", ","), (" ", ".")])
def test_long_tables_read_in_chunks(read_text, monkeypatch, shape, delimiter, decimal):
    monkeypatch.setattr(delimited, "CONFIG", replace(delimited.CONFIG, chunk_length=2**16))
    values = np.random.default_rng(1).normal(size=shape)
    values[-2, 3] = values[2, -1] = np.nan
    labels = [f"s {n}" if delimiter != " " else f"s{n}" for n in range(shape[0])]
    table = pd.DataFrame(values, pd.Index(labels, name="sample"), np.arange(shape[1]) + 0.5)
    text = table.to_csv(
        sep=delimiter, decimal=decimal, na_rep="NA" * (delimiter == " "), lineterminator="\n"
    )
    y = read_text(text + "\nExported on Monday\n")
    assert_spectra_equal(y, values, table.columns)
    assert y["sample"].values.tolist() == labels

    lines = text.split("\n")
    intact, line = lines[-4].rpartition(delimiter)[0], len(lines) - 3
    for damaged, cause in ((intact, "has"), (f"{intact}{delimiter}oops", "contains 'oops'")):
        with pytest.raises(ValueError, match=f"line {line} {cause}"):
            read_text("\n".join([*lines[:-4], damaged, *lines[-3:]]))


def build_workbook(**options):
    workbook = openpyxl.Workbook(**options)
    notes = workbook.create_sheet("Notes")
    for _ in range(30):
        notes.append(["Measured on Monday", "by", "us"])
    sheet = workbook.create_sheet("Data")
    for row in (["wavelength", *"abcd"], *np.c_[AXIS, VALUES.T].tolist()):
        sheet.append(row)
    return workbook


def rewrite_data_sheet(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = max(name for name in members if name.startswith("xl/worksheets/sheet"))
    members[name], count = re.subn(pattern, replacement, members[name])
    assert count == 1
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_workbook_ignores_its_declared_size_and_notes(tmp_path):
    path = tmp_path / "book.xlsx"
    build_workbook(write_only=True).save(path)
    assert_spectra_equal(ppf.read(path))
    workbook = build_workbook()
    workbook["Data"]["Z262144"].number_format = "0.00"
    workbook.save(path)
    assert_spectra_equal(ppf.read(path))
    rewrite_data_sheet(path, rb'<dimension ref="[^"]*"', b'<dimension ref="A1:C8"')
    assert_spectra_equal(ppf.read(path))


def test_formula_needs_a_saved_value(tmp_path):
    path, workbook = tmp_path / "book.xlsx", build_workbook()
    workbook["Data"]["C3"] = "=B3*2"
    workbook.save(path)
    with pytest.raises(ValueError, match="formula in cell C3"):
        ppf.read(path)
    rewrite_data_sheet(path, rb"</f><v ?(/>|></v>)", b"</f><v>%r</v>" % float(VALUES[1, 1]))
    assert_spectra_equal(ppf.read(path))


def test_labels_stay_text_in_results(tmp_path):
    TABLE.to_excel(tmp_path / "t.xlsx", startrow=2, startcol=1)
    y = ppf.read(tmp_path / "t.xlsx")
    assert_spectra_equal(y)
    results = xr.Dataset({"mixing": y.assign_coords(sample=["=1+1", "5 µM", *"cd"])})
    export_results(results, y, tmp_path)
    cell = openpyxl.load_workbook(tmp_path / "results.xlsx")["mixing"]["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    export_results(results, y.assign_attrs(format="text", suffix=".csv"), tmp_path)
    assert (tmp_path / "mixing.csv").read_bytes().startswith(b"\xef\xbb\xbfsample,")
    assert pd.read_csv(tmp_path / "mixing.csv")["sample"].tolist()[:2] == ["'=1+1", "5 µM"]
