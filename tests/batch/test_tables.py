"""Tables as spreadsheets, scripts and corpora save them."""

import io

import pytest

from firstword import RequestError
from firstword.batch.tables import read_table


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.tsv", 'id\ttext\n1\t"two\nlines"\n', [["id", "text"], ["1", "two\nlines"]]),
        ("a.csv", "sep=;\nname, full;text\na, b;c\n", [["name, full", "text"], ["a, b", "c"]]),
        ("a.tsv", 'id\ttext\n1\t"a\tb"\n', [["id", "text"], ["1", "a\tb"]]),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', [["id", "text"], ["1", '"a'], ["2", 'b"']]),
        ("a.tsv", 'a\tb\n1\t2\n"3\n"\t4\n5\t6', [["a", "b"], ["1", "2"], ["3\n", "4"], ["5", "6"]]),
        ("a.tsv", "sep=\t\na\tb\tc\n1\t2\t3\n", [["a", "b", "c"], ["1", "2", "3"]]),
        ("a.tsv", 'text\n"No", I said\n"a\n', [["text"], ['"No", I said'], ['"a']]),
        ("a.csv", "review\nGut, aber teuer\n", [["review"], ["Gut, aber teuer"]]),
        ("a.csv", 'review\n"a, b"\nc; d\n', [["review"], ["a, b"], ["c; d"]]),
        ("a.csv", "Preis, netto;text\n5;a\n", [["Preis, netto", "text"], ["5", "a"]]),
        ("a.csv", "\nid;text\n1;a\n", [["id", "text"], ["1", "a"]]),
        ("a.csv", "id,text,note\n1,a\n", [["id", "text", "note"], ["1", "a", ""]]),
    ],
)
def test_cells_are_those_that_a_person_sees(name, text, expected):
    columns, rows = read_table(io.StringIO(text), name)
    assert [columns, *(row.problem or row.cells for row in rows)] == expected


def test_a_single_column_that_could_be_read_in_two_ways_is_refused():
    with pytest.raises(RequestError, match="a quote that spans lines"):
        list(read_table(io.StringIO('text\n"two\nlines"\nb\n'), "a.tsv")[1])


def test_a_tsv_whose_quotes_all_close_is_read_once():
    class Counted(io.StringIO):
        lines_read = 0

        def __next__(self):
            line = super().__next__()
            self.lines_read += 1
            return line

    file = Counted("id\ttext\n" + '1\t"a ""b"""\n2\tc "d"\n' * 50)
    _, rows = read_table(file, "a.tsv")
    assert [row.cells[1] for row in rows] == ['a "b"', 'c "d"'] * 50
    assert file.lines_read == 101
