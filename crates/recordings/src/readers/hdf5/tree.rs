//! Exposes an HDF5 file's datasets as named arrays, decoding MATLAB 7.3 cells, text and sparse matrices.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use hdf5_reader::group::Group;
use hdf5_reader::reference::read_object_references;
use hdf5_reader::{Dataset, Datatype};
use itertools::Itertools;
use ndarray::ArrayD;

use super::attributes::{self, Attributes};
use super::dataset::{
    OLD_LAYOUT_HINT, get_character_count, get_shape, get_variable_kind, read_numbers, read_value,
};
use crate::interpret::arrays::source::{ArraySource, Value, Variable, VariableKind};
use crate::limits::check_value_count;
use crate::readers::matlab::{UNSUPPORTED_OBJECT_MESSAGE, decode_char_matrix, densify_sparse_matrix};

const MAX_GROUP_DEPTH: usize = 32;

enum Node {
    Dataset(Box<Dataset>),
    /// A MATLAB sparse matrix and its shape.
    Sparse(Group, Vec<usize>),
    Unreadable(String),
}

/// An index of all datasets in a file.
#[derive(Default)]
pub struct DatasetTree {
    /// The unit declared on the root group.
    default_unit: String,
    is_matlab: bool,
    offset_size: u8,
    /// Keyed by object address, which is what an HDF5 reference stores.
    nodes: HashMap<u64, Node>,
    paths_and_addresses: Vec<(String, u64)>,
    visited_groups: HashSet<u64>,
}

impl DatasetTree {
    /// Indexes the datasets under `root`. `is_matlab` selects MATLAB 7.3 conventions.
    pub fn from_root(root: &Group, is_matlab: bool) -> Result<Self> {
        let default_unit = root.get_unit().unwrap_or_default();
        let mut tree = Self { is_matlab, default_unit, offset_size: root.offset_size(), ..Self::default() };
        tree.add_group(root, "", 0)?;
        Ok(tree)
    }

    /// Adds the datasets under `group` recursively.
    fn add_group(&mut self, group: &Group, path: &str, depth: usize) -> Result<()> {
        if depth == MAX_GROUP_DEPTH || !self.visited_groups.insert(group.address()) {
            return Ok(());
        }
        if let Ok(row_count) = group.attribute("MATLAB_sparse") {
            let column_count = group.dataset("jc")?.num_elements()?.saturating_sub(1);
            let shape = vec![row_count.read_as_f64()? as usize, column_count as usize];
            self.add_node(path.to_owned(), group.address(), Node::Sparse(group.clone(), shape));
            return Ok(());
        }
        let separator = if self.is_matlab { "." } else { "/" };
        let join_path =
            |name: &str| if path.is_empty() { name.to_owned() } else { format!("{path}{separator}{name}") };
        let (group_names, dataset_names) = group.member_names()?;
        for name in dataset_names {
            // A dataset of an unsupported type must not prevent reading the others.
            match group.dataset(&name) {
                Ok(dataset) => {
                    self.add_node(join_path(&name), dataset.address(), Node::Dataset(Box::new(dataset)))
                }
                Err(error) => self.add_node(
                    join_path(&name),
                    u64::MAX - self.nodes.len() as u64,
                    Node::Unreadable(format!("{error}; {OLD_LAYOUT_HINT}")),
                ),
            }
        }
        group_names
            .iter()
            .try_for_each(|name| self.add_group(&group.group(name)?, &join_path(name), depth + 1))
    }

    fn add_node(&mut self, name: String, address: u64, node: Node) {
        self.nodes.insert(address, node);
        // `#refs#` stores the contents of MATLAB cells, which are not variables.
        if !name.starts_with('#') {
            self.paths_and_addresses.push((name, address));
        }
    }

    /// Returns the targets of a dataset of references, or `None` for any other dataset.
    fn resolve_cells(&self, dataset: &Dataset) -> Result<Option<Vec<&Node>>> {
        if !matches!(dataset.dtype(), Datatype::Reference { .. }) {
            return Ok(None);
        }
        ensure!(dataset.num_elements()? <= 1 << 24, "the cell array exceeds the limit of 2^24 cells");
        let addresses = read_object_references(&dataset.read_raw_bytes()?, self.offset_size)?;
        let cells: Option<Vec<_>> = addresses.iter().map(|address| self.nodes.get(address)).collect();
        cells.context("some cells of the cell array do not contain arrays").map(Some)
    }

    /// Returns the kind and logical shape of `node`. The kind of a cell array is `Other` here.
    fn get_kind_and_shape(&self, node: &Node) -> (VariableKind, Vec<usize>) {
        match node {
            Node::Unreadable(_) => (VariableKind::Unreadable, Vec::new()),
            Node::Sparse(_, shape) => (VariableKind::Numbers, shape.clone()),
            Node::Dataset(dataset) if !self.is_matlab => {
                let axis_count = dataset.ndim() - usize::from(get_character_count(dataset).is_some());
                (get_variable_kind(dataset), get_shape(dataset)[..axis_count].to_vec())
            }
            Node::Dataset(dataset) if dataset.attribute("MATLAB_empty").is_ok() => {
                (VariableKind::Numbers, vec![0, 0])
            }
            Node::Dataset(dataset) => {
                let shape = get_shape(dataset).into_iter().rev().collect_vec();
                let class = dataset.attribute("MATLAB_class").and_then(|class| class.read_string());
                match class.as_deref() {
                    Ok("char") => (VariableKind::Labels, shape.into_iter().take(1).collect()),
                    _ if dataset.attribute("MATLAB_object_decode").is_ok() => (VariableKind::Other, shape),
                    _ => (get_variable_kind(dataset), shape),
                }
            }
        }
    }

    fn list_cell_kinds_and_sizes(&self, cells: &[&Node]) -> Vec<(VariableKind, usize)> {
        let kinds_and_shapes = cells.iter().map(|cell| self.get_kind_and_shape(cell));
        kinds_and_shapes
            .map(|(kind, shape)| (kind, shape.into_iter().fold(1, usize::saturating_mul)))
            .collect()
    }

    fn read_node(&self, node: &Node) -> Result<Value> {
        match (node, self.get_kind_and_shape(node)) {
            (Node::Unreadable(reason), _) => bail!("{reason}"),
            (Node::Sparse(group, shape), _) => {
                // An all-zero sparse matrix has only the `jc` dataset.
                let read_component =
                    |name| group.dataset(name).map_or(Ok(Vec::new()), |dataset| read_numbers(&dataset));
                densify_sparse_matrix(
                    shape[0],
                    &read_component("ir")?,
                    &read_component("jc")?,
                    &read_component("data")?,
                )
            }
            (Node::Dataset(dataset), _) if !self.is_matlab => read_value(dataset),
            (_, (_, shape)) if shape == [0, 0] => Ok(Value::Numbers(ArrayD::zeros(shape))),
            (Node::Dataset(dataset), _) if dataset.attribute("MATLAB_object_decode").is_ok() => {
                bail!(UNSUPPORTED_OBJECT_MESSAGE)
            }
            (Node::Dataset(dataset), (VariableKind::Labels, shape)) => {
                Ok(Value::Strings(decode_char_matrix(&read_numbers(dataset)?, shape.iter().product())))
            }
            (Node::Dataset(dataset), _) => {
                Ok(Value::Numbers(read_value(dataset)?.into_numbers()?.reversed_axes()))
            }
        }
    }
}

impl ArraySource for DatasetTree {
    fn list_variables(&self) -> Vec<Variable> {
        let paths_by_address: HashMap<u64, &str> =
            self.paths_and_addresses.iter().map(|(name, address)| (*address, name.as_str())).collect();
        let variables = self.paths_and_addresses.iter().unique_by(|(_, address)| address).filter_map(
            |(name, address)| {
                let (kind, shape) = self.get_kind_and_shape(&self.nodes[address]);
                let mut variable = Variable { name: name.clone(), shape, kind, ..Variable::default() };
                if let Node::Dataset(dataset) = &self.nodes[address] {
                    if attributes::is_dimension_placeholder(dataset) {
                        return None;
                    }
                    if let Ok(Some(cells)) = self.resolve_cells(dataset) {
                        variable.kind =
                            VariableKind::from_cells(self.list_cell_kinds_and_sizes(&cells).into_iter());
                    }
                    variable.unit = dataset.get_unit().unwrap_or_else(|| self.default_unit.clone());
                    variable.dimension_names =
                        attributes::read_dimension_names(dataset, &paths_by_address, self.offset_size);
                    variable.dimension_names.truncate(variable.shape.len());
                }
                Some(variable)
            },
        );
        variables.collect()
    }

    fn load_variable(&mut self, name: &str) -> Result<Value> {
        let (_, address) = self
            .paths_and_addresses
            .iter()
            .find(|(candidate, _)| candidate == name)
            .with_context(|| format!("dataset `{name}` not found"))?;
        if let Node::Dataset(dataset) = &self.nodes[address]
            && let Some(cells) = self.resolve_cells(dataset)?
        {
            let value_counts =
                self.list_cell_kinds_and_sizes(&cells).into_iter().map(|(_, value_count)| value_count);
            check_value_count(&[value_counts.fold(0, usize::saturating_add)])?;
            return Ok(Value::Cells(cells.into_iter().map(|cell| self.read_node(cell)).try_collect()?));
        }
        self.read_node(&self.nodes[address])
    }

    fn is_matlab(&self) -> bool {
        self.is_matlab
    }
}
