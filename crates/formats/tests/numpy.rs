//! Tests of `.npy` decoding and its error messages.
use mcctl_formats::numpy::NumpyFile;

fn open_npy(descr: &str, fortran_order: &str, shape: &str, data: &[u8]) -> anyhow::Result<NumpyFile> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': {fortran_order}, 'shape': ({shape}), }}\n");
    let file = tempfile::NamedTempFile::new()?;
    let header_length = (header.len() as u16).to_le_bytes();
    std::fs::write(&file, [b"\x93NUMPY\x01\x00", &header_length[..], header.as_bytes(), data].concat())?;
    NumpyFile::open(file.path())
}

#[test]
fn reads_values_in_c_order() {
    assert_eq!(
        open_npy("|u1", "True", "2, 3", &[1, 4, 2, 5, 3, 6]).unwrap().read_bytes("").unwrap(),
        [1, 2, 3, 4, 5, 6]
    );
    assert_eq!(
        open_npy(">i2", "False", "2,", &[255, 254, 1, 0]).unwrap().read_numbers("").unwrap(),
        [-2.0, 256.0]
    );
    assert_eq!(open_npy("<f2", "False", "", &[0, 0x3e]).unwrap().read_numbers("").unwrap(), [1.5]);
    assert_eq!(open_npy("|S2", "False", "2,", b"a\0bc").unwrap().read_strings("").unwrap(), ["a", "bc"]);
    assert_eq!(open_npy("<U1", "False", "1,", &[0xe9, 0, 0, 0]).unwrap().read_strings("").unwrap(), ["é"]);
}

#[test]
fn reports_unsupported_and_corrupt_arrays() {
    let get_error_message = |descr, shape| {
        open_npy(descr, "False", shape, &[0; 16])
            .and_then(|mut file| file.read_numbers(""))
            .unwrap_err()
            .to_string()
    };
    assert!(get_error_message("<c8", "2,").contains("complex"));
    for expected_substring in ["pickled", "labels with `.astype(str)`", "numbers with `.astype(float)`"] {
        assert!(get_error_message("|O", "2,").contains(expected_substring));
    }
    assert!(get_error_message("<f8", "3,").contains("truncated"));
    assert!(get_error_message("<f8", "1000000, 1000000").contains("declares 1000000 x 1000000 values"));
    assert!(get_error_message("<f8", "4294967296, 4294967296").contains("corrupt"));
}
