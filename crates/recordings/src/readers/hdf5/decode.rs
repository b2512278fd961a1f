//! Decodes raw HDF5 data: element types, numbers, text and compressed chunks.

use anyhow::Result;
use hdf5_reader::error::Error;
use hdf5_reader::{ByteOrder, Datatype};
use mcctl_formats::element::{ElementKind, ElementType};

/// Returns the encoding of a numeric `datatype`, or `None` for any other type.
pub fn get_element_type(datatype: &Datatype) -> Option<ElementType> {
    let (kind, size, byte_order) = match datatype {
        Datatype::FixedPoint { size, signed: true, byte_order } => (ElementKind::Signed, size, byte_order),
        Datatype::FixedPoint { size, byte_order, .. } => (ElementKind::Unsigned, size, byte_order),
        Datatype::FloatingPoint { size, byte_order } => (ElementKind::Float, size, byte_order),
        // PyTables stores booleans as bitfields.
        Datatype::Bitfield { size, byte_order } => (ElementKind::Unsigned, size, byte_order),
        // h5py stores booleans as enums.
        Datatype::Enum { base, .. } => return get_element_type(base),
        _ => return None,
    };
    Some(ElementType {
        kind,
        byte_count: usize::from(*size),
        is_big_endian: *byte_order == ByteOrder::BigEndian,
    })
}

/// Decodes `raw_bytes` as `datatype`. Returns an empty vector if the type is not numeric.
pub fn decode_numbers(datatype: &Datatype, raw_bytes: &[u8]) -> Vec<f64> {
    let mut values = Vec::new();
    get_element_type(datatype)
        .and_then(|element_type| element_type.decode_into(raw_bytes, &mut values).ok())
        .map_or(Vec::new(), |()| values)
}

/// Decodes NUL-padded text.
pub fn decode_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}

/// Decompresses one chunk of h5py's LZF filter. `chunk_bytes` is the uncompressed size, if declared.
pub fn decompress_lzf(compressed_bytes: &[u8], chunk_bytes: Option<&u32>) -> Result<Vec<u8>, Error> {
    // The maximum LZF compression ratio is 88: 264 bytes from 3.
    let mut chunk = vec![
        0;
        chunk_bytes
            .map_or(usize::MAX, |&chunk_bytes| chunk_bytes as usize + 8)
            .min(88 * compressed_bytes.len())
    ];
    let length = lzf_rust::decompress(compressed_bytes, &mut chunk)
        .map_err(|error| Error::InvalidData(error.to_string()))?;
    chunk.truncate(length);
    Ok(chunk)
}

/// Returns the last component of `path`.
pub fn get_base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}
