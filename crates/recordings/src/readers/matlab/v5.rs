//! Reads MAT-files of versions 5 to 7, which are trees of tagged data elements.
//!
//! Existing crates are insufficient: `matfile` supports no cells or structs, and `matrw` panics on corrupt
//! files and on valid ones that contain an object, a logical sparse matrix or `-v6` text.

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::read::ZlibDecoder;
use itertools::Itertools;
use mcctl_formats::CORRUPT_FILE_MESSAGE;
use mcctl_formats::element::{ElementKind, ElementType, count_elements, try_with_capacity};
use ndarray::{ArrayD, IxDyn, ShapeBuilder};

use super::{UNSUPPORTED_OBJECT_MESSAGE, decode_char_matrix, densify_sparse_matrix};
use crate::interpret::arrays;
use crate::interpret::arrays::source::{ArraySource, Value, Variable, VariableKind};
use crate::limits::check_value_count;
use crate::options::Options;
use crate::recording::Recording;

const HEADER_BYTES: usize = 128;
const MAX_DEPTH: usize = 32;
const TYPE_COMPRESSED: u32 = 15;
const TYPE_UTF8: u32 = 16;

/// Returns whether `prefix` has a version 5 MAT-file header, in either byte order.
pub fn is_mat5(prefix: &[u8]) -> bool {
    matches!(prefix.get(HEADER_BYTES - 4..HEADER_BYTES), Some(b"\0\x01IM" | b"\x01\0MI"))
}

/// Parses the file's variables, and interprets them as named arrays.
pub fn read_recordings(path: &Path, options: &Options) -> Result<Vec<Recording>> {
    let contents = fs::read(path)?;
    let is_big_endian = contents.get(HEADER_BYTES - 2) == Some(&b'M');
    let mut remaining = DataElement {
        data_type: 0,
        bytes: contents.get(HEADER_BYTES..).context(CORRUPT_FILE_MESSAGE)?,
        is_big_endian,
    };
    let mut elements = Vec::new();
    while !remaining.bytes.is_empty() {
        let element = remaining.take_element()?;
        elements.push((
            element,
            if element.data_type == TYPE_COMPRESSED { element.inflate()? } else { Vec::new() },
        ));
    }
    let mut variables = VariableList(Vec::new());
    for (element, inflated_bytes) in &elements {
        let (name, node) = Node::parse(
            if element.data_type == TYPE_COMPRESSED {
                DataElement { bytes: inflated_bytes, ..*element }
            } else {
                *element
            },
            0,
        )?;
        // The unnamed variable stores the internal data of objects.
        if !name.is_empty() {
            variables.add_variable(name, node);
        }
    }
    arrays::read_recordings(&mut variables, options)
}

/// A tagged data element.
#[derive(Clone, Copy)]
struct DataElement<'a> {
    data_type: u32,
    bytes: &'a [u8],
    is_big_endian: bool,
}

impl<'a> DataElement<'a> {
    /// Reads the 32-bit word at `index`, in words.
    fn read_u32(self, index: usize) -> Result<u32> {
        let bytes = *self.bytes.as_chunks().0.get(index).context(CORRUPT_FILE_MESSAGE)?;
        Ok(if self.is_big_endian { u32::from_be_bytes(bytes) } else { u32::from_le_bytes(bytes) })
    }

    /// Removes and returns the first subelement.
    fn take_element(&mut self) -> Result<Self> {
        let tag = self.read_u32(0)?;
        // In the small data element format, the type and size share one word, and up to four bytes follow.
        let (data_type, start, size) =
            if tag >> 16 == 0 { (tag, 8, self.read_u32(1)?) } else { (tag & 0xffff, 4, tag >> 16) };
        let end = start + size as usize;
        let bytes = self.bytes.get(start..end).context(CORRUPT_FILE_MESSAGE)?;
        self.bytes = self
            .bytes
            .get(if data_type == TYPE_COMPRESSED { end } else { end.next_multiple_of(8) }..)
            .unwrap_or_default();
        Ok(Self { data_type, bytes, ..*self })
    }

    /// Decompresses the contained element. The buffer grows with the actual data, not with the declared size.
    fn inflate(self) -> Result<Vec<u8>> {
        let (mut stream, mut tag, mut bytes) = (ZlibDecoder::new(self.bytes), [0; 8], Vec::new());
        stream.read_exact(&mut tag).context(CORRUPT_FILE_MESSAGE)?;
        let size = DataElement { bytes: &tag, ..self }.read_u32(1)?;
        stream.take(u64::from(size) + 8).read_to_end(&mut bytes).context(CORRUPT_FILE_MESSAGE)?;
        Ok(bytes)
    }

    fn decode_numbers(self) -> Result<Vec<f64>> {
        let (kind, byte_count) = match self.data_type {
            1 => (ElementKind::Signed, 1),
            2 | TYPE_UTF8 => (ElementKind::Unsigned, 1),
            3 => (ElementKind::Signed, 2),
            4 | 17 => (ElementKind::Unsigned, 2),
            5 => (ElementKind::Signed, 4),
            6 | 18 => (ElementKind::Unsigned, 4),
            7 => (ElementKind::Float, 4),
            9 => (ElementKind::Float, 8),
            12 => (ElementKind::Signed, 8),
            13 => (ElementKind::Unsigned, 8),
            _ => bail!(CORRUPT_FILE_MESSAGE),
        };
        let mut values = try_with_capacity(self.bytes.len() / byte_count)?;
        ElementType { kind, byte_count, is_big_endian: self.is_big_endian }
            .decode_into(self.bytes, &mut values)
            .map(|()| values)
    }
}

struct Node<'a> {
    shape: Vec<usize>,
    content: Content<'a>,
}

enum Content<'a> {
    Numbers(DataElement<'a>),
    /// Row indices, column offsets and values.
    Sparse([DataElement<'a>; 3]),
    Strings(Vec<String>),
    Cells(Vec<Node<'a>>),
    /// For each field, its value in each element of the struct array.
    Fields(Vec<(String, Vec<Node<'a>>)>),
    Unreadable(&'static str),
}

fn decode_name(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).split('\0').next().unwrap_or_default().to_owned()
}

impl<'a> Node<'a> {
    fn parse(mut remaining: DataElement<'a>, depth: usize) -> Result<(String, Self)> {
        if remaining.bytes.is_empty() {
            return Ok((
                String::new(),
                Self {
                    shape: vec![0, 0],
                    content: Content::Numbers(DataElement { data_type: 9, ..remaining }),
                },
            ));
        }
        let flags = remaining.take_element()?.read_u32(0)?;
        let (class, is_logical, is_complex) = (flags & 0xff, flags & 0x200 != 0, flags & 0x800 != 0);
        // An opaque object (class 17) has no dimensions subelement.
        let shape = if class == 17 { vec![1.0; 2] } else { remaining.take_element()?.decode_numbers()? };
        let mut shape = shape.into_iter().map(|length| length as usize).collect_vec();
        ensure!((2..=MAX_DEPTH).contains(&shape.len()), CORRUPT_FILE_MESSAGE);
        let (variable_name, element_count) = (
            decode_name(remaining.take_element()?.bytes),
            count_elements(&shape).context(CORRUPT_FILE_MESSAGE)?,
        );
        let parse_child = |remaining: &mut DataElement<'a>| {
            anyhow::Ok(Self::parse(remaining.take_element()?, depth + 1)?.1)
        };
        let content = match class {
            _ if is_complex => Content::Unreadable(
                "the variable contains complex numbers; save their real part or their magnitude",
            ),
            _ if depth == MAX_DEPTH => Content::Unreadable("the variable exceeds the maximum nesting depth"),
            1 => Content::Cells((0..element_count).map(|_| parse_child(&mut remaining)).try_collect()?),
            2 => {
                let field_name_length = remaining.take_element()?.read_u32(0)?.max(1) as usize;
                let mut fields = remaining
                    .take_element()?
                    .bytes
                    .chunks(field_name_length)
                    .map(|field| (decode_name(field), Vec::new()))
                    .collect_vec();
                for index in 0..element_count.saturating_mul(fields.len()) {
                    let field_index = index % fields.len();
                    fields[field_index].1.push(parse_child(&mut remaining)?);
                }
                Content::Fields(fields)
            }
            4 => {
                let element = remaining.take_element()?;
                let codes = match element.data_type {
                    TYPE_UTF8 => {
                        String::from_utf8_lossy(element.bytes).chars().map(|c| u32::from(c).into()).collect()
                    }
                    _ => element.decode_numbers()?,
                };
                let rows = decode_char_matrix(&codes, shape[0]);
                shape = vec![rows.len()];
                Content::Strings(rows)
            }
            5 => {
                let (row_indices, column_offsets, values) =
                    (remaining.take_element()?, remaining.take_element()?, remaining.take_element()?);
                // MATLAB tags logical values as doubles, but writes bytes.
                let is_byte_data = is_logical && values.bytes.len() <= row_indices.bytes.len() / 4;
                Content::Sparse([
                    row_indices,
                    column_offsets,
                    if is_byte_data { DataElement { data_type: 2, ..values } } else { values },
                ])
            }
            6..=15 => Content::Numbers(remaining.take_element()?),
            _ => Content::Unreadable(UNSUPPORTED_OBJECT_MESSAGE),
        };
        Ok((variable_name, Self { shape, content }))
    }

    fn get_kind(&self) -> VariableKind {
        match &self.content {
            Content::Numbers(_) | Content::Sparse(_) => VariableKind::Numbers,
            Content::Strings(_) => VariableKind::Labels,
            Content::Cells(cells) => {
                VariableKind::from_cells(cells.iter().map(|cell| (cell.get_kind(), cell.count_values())))
            }
            Content::Fields(_) | Content::Unreadable(_) => VariableKind::Other,
        }
    }

    fn count_values(&self) -> usize {
        match &self.content {
            Content::Cells(cells) => cells.iter().map(Self::count_values).fold(0, usize::saturating_add),
            _ => self.shape.iter().product(),
        }
    }

    fn decode_value(&self) -> Result<Value> {
        check_value_count(&[self.count_values()])?;
        Ok(match &self.content {
            Content::Numbers(element) => Value::Numbers(
                ArrayD::from_shape_vec(IxDyn(&self.shape).f(), element.decode_numbers()?)
                    .ok()
                    .context(CORRUPT_FILE_MESSAGE)?,
            ),
            Content::Sparse([row_indices, column_offsets, values]) => densify_sparse_matrix(
                self.shape[0],
                &row_indices.decode_numbers()?,
                &column_offsets.decode_numbers()?,
                &values.decode_numbers()?,
            )?,
            Content::Strings(strings) => Value::Strings(strings.clone()),
            Content::Cells(cells) => Value::Cells(cells.iter().map(Self::decode_value).try_collect()?),
            Content::Fields(_) => {
                bail!(
                    "the variable is a cell array of structs; save them as a struct array, with \
                     `[cells{{:}}]`"
                )
            }
            Content::Unreadable(reason) => bail!(*reason),
        })
    }
}

struct VariableList<'a>(Vec<(String, Node<'a>)>);

impl<'a> VariableList<'a> {
    /// Adds `node`, flattening a struct to one variable per field. A struct array yields one cell array per field.
    fn add_variable(&mut self, name: String, node: Node<'a>) {
        let Content::Fields(fields) = node.content else { return self.0.push((name, node)) };
        for (field, mut cells) in fields {
            let child = match cells.len() {
                1 => cells.remove(0),
                _ => Node { shape: node.shape.clone(), content: Content::Cells(cells) },
            };
            self.add_variable(format!("{name}.{field}"), child);
        }
    }
}

impl ArraySource for VariableList<'_> {
    fn list_variables(&self) -> Vec<Variable> {
        let build_variable = |(name, node): &(String, Node)| Variable {
            name: name.clone(),
            shape: node.shape.clone(),
            kind: node.get_kind(),
            ..Variable::default()
        };
        self.0.iter().map(build_variable).collect()
    }

    fn load_variable(&mut self, name: &str) -> Result<Value> {
        self.0
            .iter()
            .find(|(candidate, _)| candidate == name)
            .with_context(|| format!("variable `{name}` not found"))?
            .1
            .decode_value()
    }

    fn is_matlab(&self) -> bool {
        true
    }
}
