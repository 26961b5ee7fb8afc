use candle_core::Tensor;
use indexmap::IndexMap;
use indicatif::{DecimalBytes, HumanCount};

use super::Callback;
use crate::nn::{ParamStore, frozen};
use crate::settings;
use crate::{Result, Run, console};

settings! {
    /// Prints a table of the model's layers when training starts. Its type is `model_summary`, and a
    /// Trainer has one unless `enable_model_summary` is off.
    pub struct ModelSummary {
        /// How many parts of a dotted name make a row; 1 by default.
        max_depth: usize = 1,
    }
}

#[derive(Default)]
struct Counts {
    shapes: Vec<String>,
    trainable: u64,
    frozen: u64,
    bytes: u64,
}

impl Counts {
    fn add(&mut self, tensor: &Tensor, is_trainable: bool) {
        let shape = frozen::shape_of(tensor);
        let count = if is_trainable { &mut self.trainable } else { &mut self.frozen };
        *count += shape.elem_count() as u64;
        self.bytes += (tensor.elem_count() * tensor.dtype().size_in_bytes()) as u64;
        self.shapes.push(format!("{:?}", shape.dims()));
    }

    fn row(&self, name: &str, description: String) -> Vec<String> {
        let trainable = HumanCount(self.trainable).to_string();
        vec![name.to_owned(), description, trainable, HumanCount(self.frozen).to_string()]
    }
}

impl ModelSummary {
    /// A row for each top-level layer.
    pub fn new() -> Self {
        Self::default()
    }

    /// The table for the parameters in `store`.
    pub fn table(&self, store: &ParamStore) -> String {
        let mut layers = IndexMap::<String, Counts>::new();
        let mut total = Counts::default();
        let mut add = |name: &str, tensor: &Tensor, is_trainable: bool| {
            let layer: Vec<_> = name.split('.').take(self.max_depth.max(1)).collect();
            layers.entry(layer.join(".")).or_default().add(tensor, is_trainable);
            total.add(tensor, is_trainable);
        };
        for (name, tensor) in store.constants() {
            add(&name, &tensor, false);
        }
        for parameter in store.parameters() {
            add(parameter.name(), parameter.variable(), parameter.is_trainable());
        }
        let mut rows = vec![["Layer", "Shapes", "Trainable", "Frozen"].map(String::from).to_vec()];
        for (name, counts) in &layers {
            let shapes = match counts.shapes.len() {
                ..=2 => counts.shapes.join(" "),
                count => format!("{count} tensors"),
            };
            rows.push(counts.row(name, shapes));
        }
        rows.push(total.row("Total", DecimalBytes(total.bytes).to_string()));
        console::table(&rows)
    }
}

#[typetag::serde(name = "model_summary")]
impl Callback for ModelSummary {
    fn changes_weights(&self) -> bool {
        false
    }

    fn on_fit_start(&mut self, run: &mut Run) -> Result<()> {
        console::info(self.table(run.store()));
        Ok(())
    }
}
