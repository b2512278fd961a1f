//! Tests of CSV dialect detection, header detection and error messages.
use mcctl_formats::table::{HeaderHints, Table};

fn parse_table(csv_text: &str) -> Table {
    Table::parse(csv_text.as_bytes(), HeaderHints::default()).unwrap()
}

fn get_error_message(csv_text: &str) -> String {
    let result =
        Table::parse(csv_text.as_bytes(), HeaderHints::default()).and_then(|table| table.parse_number(0, 1));
    format!("{:#}", result.unwrap_err())
}

#[test]
fn all_dialects_parse_to_the_same_table() {
    let reference_csv = "name,rate,n\na,1.5,3\nb,,4\nc,1.234,5\n";
    let utf16_bytes: Vec<u8> =
        format!("\u{feff}{reference_csv}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let csv_dialects = [
        reference_csv,
        "\u{feff}Name;RATE ; n\r\na;1,5;3\r\n;;\r\nb;#N/A;4\r\nc;1,234;5",
        "sep=;\nname;rate;n;;\na;1.5;3;;\nb;NA;4;;\nc;1.234;5;;\n",
        "Monkey 1, day 2\n\nname\trate\tn\na\t1,5\t3\nb\tNaN\t4\nc\t1,234\t5\n",
        "Rates,,\nSaved,today,\nname,rate,n\ra,\"1,5\",3\rb,,4\rc,\"1,234\",5\r",
        ",name, \"rate\",n\n,a,1.5,3\n,b,,4\n,c,1.234,5\n",
        "name rate  n\na 1.5 3\nb nan 4\nc 1.234 5\n",
        "# name,rate,n\na,15e-1,3\nb,nan,4\nc,1.234,5\n",
    ];
    for bytes in csv_dialects.iter().map(|csv_text| csv_text.as_bytes()).chain([&utf16_bytes[..]]) {
        let table = Table::parse(bytes, HeaderHints::default()).unwrap();
        let columns = ["name", "rate", "n"].map(|name| table.find_column(name));
        let rates: Vec<f64> = (0..table.row_count()).map(|row| table.parse_number(row, 1).unwrap()).collect();
        assert_eq!(
            format!("{columns:?} {rates:?} {} {}", table.column_count(), table.get_cell(2, 0)),
            "[Some(0), Some(1), Some(2)] [1.5, NaN, 1.234] 3 c",
            "{}",
            String::from_utf8_lossy(bytes)
        );
    }
}

#[test]
fn detects_header_row() {
    let parse_header = |csv_text| parse_table(csv_text).header.map(|names| names.join("|"));
    assert_eq!(parse_header("1,2\n3,4\n"), None);
    assert_eq!(parse_header("a,2\nb,4\n"), None);
    assert_eq!(parse_header("NaN,2\n3,4\n"), None);
    assert_eq!(parse_header("file,class\na.png,cat\n").unwrap(), "file|class");
    assert_eq!(parse_header("0,1,2\n3,4,1\n").unwrap(), "0|1|2");
    assert_eq!(parse_header(",17,23\n0,4,1\n1,2,2\n").unwrap(), "|17|23");
    assert_eq!(parse_header("\"a\" \"b\"\n\"1\" 4 1\n\"2\" 2 2\n").unwrap(), "|a|b");
}

#[test]
fn detects_header_in_comment() {
    let comments = ["", "# Monkey A, day 2: \"V1\n#\n# four words of notes\n"];
    for (comments, marker) in
        comments.into_iter().flat_map(|comments| ["# ", "#\t", "#  "].map(|marker| (comments, marker)))
    {
        for (header_separator, row_separator) in
            [(" ", " "), ("\t", "\t"), (",", ","), (" ", "\t"), (", ", " "), (" ", ",")]
        {
            let (header_line, data_lines) = (
                "ori n0 n1 n2".replace(' ', header_separator),
                "0 1 2 3\n45 2 2 5\n".replace(' ', row_separator),
            );
            let csv_text = format!("{comments}{marker}{header_line}\n{data_lines}");
            let table = parse_table(&csv_text);
            assert_eq!(
                (table.row_count(), table.get_cell(1, 0), table.get_cell(1, 3)),
                (2, "45", "5"),
                "{csv_text}"
            );
            assert_eq!(table.get_line_number(1), csv_text.lines().count());
            assert_eq!(table.header.unwrap(), ["ori", "n0", "n1", "n2"], "{csv_text}");
        }
    }
    let parse_header = |csv_text| parse_table(csv_text).header.map(|names| names.join("|"));
    assert_eq!(parse_header("# ori n1\nblank 3\n45 2\n").unwrap(), "ori|n1");
    assert_eq!(parse_header("# file,class\na.png,cat\n").unwrap(), "file|class");
    assert_eq!(parse_header("# two words\n# and some more words\nori n1\n0 3\n").unwrap(), "ori|n1");
    assert_eq!(parse_header("#\tori\tn1\n1\t0\t3\n").unwrap(), "#|ori|n1");
    assert_eq!(parse_header("# counts\n4 1 3\n"), None);
}

#[test]
fn rejects_header_width_mismatch() {
    assert!(
        get_error_message("ori (deg) n0 n1\n0 1 2\n45 2 2\n").contains("4 names, but no row has more than 3")
    );
    assert!(get_error_message("# ori (deg) n0 n1\n0 1 2\n45 2 2\n").contains("4 names for 3 columns"));
    assert!(get_error_message("# n0 n1\n0 1 2\n45 2 2\n").contains("2 names for 3 columns"));
    assert!(get_error_message("# ori n0 n1\n# Monday\n0 1 2\n45 2 2\n").contains("for 3 columns"));
    assert_eq!(parse_table("a,b,c\n1,2,\n3,4,\n").column_count(), 3);
}

#[test]
fn errors_include_line_number() {
    assert_eq!(get_error_message("a,b\r\n\r\n1,x\r\n"), "line 3, column `b`: `x` is not a number");
    assert!(
        get_error_message("a;b\n1;1,234\n").starts_with("line 2, column `b`: `1,234` could be 1234 or 1.234")
    );
    assert!(get_error_message("a,b\n1,2\n1,2\n1,2,5\n").starts_with("line 4 has 3 cells"));
    assert!(get_error_message("a,b,c\n1,2,3\n1,2").starts_with("line 3 is incomplete"));
    assert_eq!(parse_table("a;b\n0,5;1.234\n").parse_number(0, 1).unwrap(), 1234.0);
}
