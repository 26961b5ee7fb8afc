//! The transaction log that `wandb sync` reads: protobuf records in LevelDB's log framing. Only the
//! fields that we write are declared.

use prost::Message;

const BLOCK: usize = 32 << 10;
const FRAME_HEADER: usize = 7;
/// The name, a magic number and version 0.
pub const FILE_HEADER: &[u8] = b":W&B\xe1\xbe\x00";

/// The bytes of `record` for a file that is `offset` long. No frame crosses a block's end.
pub fn frame(record: &Record, offset: u64) -> Vec<u8> {
    let (message, mut bytes) = (record.encode_to_vec(), Vec::new());
    let (mut rest, mut is_first) = (&message[..], true);
    loop {
        let room = BLOCK - ((offset + bytes.len() as u64) % BLOCK as u64) as usize;
        if room < FRAME_HEADER {
            bytes.resize(bytes.len() + room, 0);
            continue;
        }
        let piece;
        (piece, rest) = rest.split_at(rest.len().min(room - FRAME_HEADER));
        let kind: u8 = match (is_first, rest.is_empty()) {
            (true, true) => 1,
            (true, false) => 2,
            (false, false) => 3,
            (false, true) => 4,
        };
        bytes.extend(crc32fast::hash(&[&[kind], piece].concat()).to_le_bytes());
        bytes.extend((piece.len() as u16).to_le_bytes());
        bytes.push(kind);
        bytes.extend(piece);
        if rest.is_empty() {
            return bytes;
        }
        is_first = false;
    }
}

#[derive(Message)]
pub struct Record {
    #[prost(int64, tag = "1")]
    pub number: i64,
    #[prost(message, optional, tag = "2")]
    pub history: Option<History>,
    #[prost(message, optional, tag = "3")]
    pub summary: Option<Items>,
    #[prost(message, optional, tag = "12")]
    pub metric: Option<Metric>,
    #[prost(message, optional, tag = "17")]
    pub run: Option<Run>,
    #[prost(message, optional, tag = "18")]
    pub exit: Option<Exit>,
}

#[derive(Message)]
pub struct Run {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(string, tag = "2")]
    pub entity: String,
    #[prost(string, tag = "3")]
    pub project: String,
    #[prost(message, optional, tag = "4")]
    pub config: Option<Items>,
    #[prost(string, tag = "8")]
    pub name: String,
    #[prost(message, optional, tag = "17")]
    pub start_time: Option<Integer>,
}

/// What `wandb.define_metric` records.
#[derive(Message)]
pub struct Metric {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub glob_name: String,
    /// The horizontal axis of its chart.
    #[prost(string, tag = "4")]
    pub step_metric: String,
    #[prost(message, optional, tag = "6")]
    pub options: Option<MetricOptions>,
}

#[derive(Message)]
pub struct MetricOptions {
    #[prost(bool, tag = "3")]
    pub defined: bool,
}

#[derive(Message)]
pub struct History {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Item>,
    #[prost(message, optional, tag = "2")]
    pub step: Option<Integer>,
}

#[derive(Message)]
pub struct Items {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Item>,
}

#[derive(Clone, Message)]
pub struct Item {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "16")]
    pub json: String,
}

/// A history step, or a timestamp in whole seconds.
#[derive(Message)]
pub struct Integer {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

#[derive(Message)]
pub struct Exit {
    #[prost(int32, tag = "1")]
    pub code: i32,
    /// In seconds.
    #[prost(int32, tag = "2")]
    pub runtime: i32,
}
