//! The loader on its own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use candle_lightning::data::{Batch, Batches, Collate, LoaderState, Mode, Sequence, Stream};
use candle_lightning::prelude::*;
use proptest::prelude::{prop, prop_assert_eq, proptest};
use rand::RngCore;

use crate::support::*;

/// A sample's number, and a draw of its generator.
type Sample = [u32; 2];

fn loader(kind: usize, len: u32, batch_size: usize) -> DataLoader<Tensor> {
    let draw = |n: u32, rng: &mut nn::Rng| Ok([n, rng.next_u32()]);
    let indexed = DataLoader::new((0..len).collect::<InMemory<_>>().augment(draw), batch_size);
    let stream = DataLoader::from_stream(
        Stream::new(move || Ok((0..len).map(Ok))).augment(draw),
        batch_size,
    );
    match kind {
        0 => indexed,
        1 => indexed.shuffle(true),
        2 => indexed.bucket_by_length(&(0..len as usize).map(|n| n * 7 % 13).collect::<Vec<_>>()),
        3 => stream,
        4 => stream.shuffle_buffer(5),
        _ => indexed.weighted(&(1..=len).map(f64::from).collect::<Vec<_>>()),
    }
}

fn samples(batch: Result<Tensor>) -> Vec<Sample> {
    batch.unwrap().to_vec2().unwrap().iter().map(|row: &Vec<u32>| [row[0], row[1]]).collect()
}

/// Up to `most` batches, until `epochs` are over.
fn read(batches: &mut Batches<Tensor>, epochs: usize, most: usize) -> Vec<(usize, Vec<Sample>)> {
    let mut all = Vec::new();
    while batches.current_epoch() < epochs && all.len() < most {
        let epoch = batches.current_epoch();
        all.extend(batches.epoch().take(most - all.len()).map(|batch| (epoch, samples(batch))));
    }
    all
}

fn first_epoch(loader: &DataLoader<Tensor>) -> Vec<u32> {
    loader.batches().unwrap().epoch().flat_map(samples).map(|sample| sample[0]).collect()
}

fn through_json(state: &LoaderState) -> LoaderState {
    serde_json::from_str(&serde_json::to_string(state).unwrap()).unwrap()
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn workers_modes_and_resuming_do_not_change_the_stream(
        (kind, len, batch_size, drop_last) in (0..6usize, 1..150u32, 1..7usize, prop::bool::ANY),
        (workers, mode) in (0..5usize, prop::sample::select(&[Mode::Sync, Mode::Async, Mode::Rebatched])),
        stop in 0..60usize,
    ) {
        let plain = loader(kind, len, batch_size).seed(3).drop_last(drop_last).workers(0);
        let expected = read(&mut plain.batches()?, 3, usize::MAX);
        let busy = plain.workers(workers).mode(mode);
        let mut batches = busy.batches()?;
        let mut found = read(&mut batches, 3, stop);
        found.extend(read(&mut busy.resume(&through_json(&batches.state()))?, 3, usize::MAX));
        prop_assert_eq!(&found, &expected);

        let first: Vec<_> = expected.iter().filter(|(epoch, _)| *epoch == 0).flat_map(|(_, batch)| batch).collect();
        prop_assert_eq!(first.len(), len as usize - if drop_last { len as usize % batch_size } else { 0 });
        prop_assert_eq!(first.iter().map(|sample| sample[usize::from(kind == 5)]).collect::<BTreeSet<_>>().len(), first.len());
    }
}

type Shard = Vec<(usize, Vec<Sample>)>;

/// Three epochs of one of two ranks, with a stop at the second step of the second.
pub fn resumed_shard(rank: usize) -> Shard {
    let shard = loader(1, 45, 4).workers(4).shard(rank, 2);
    let (unbroken, mut batches) =
        (read(&mut shard.batches().unwrap(), 3, usize::MAX), shard.batches().unwrap());
    let mut resumed = read(&mut batches, 3, shard.batches_per_epoch().unwrap() + 2);
    assert_eq!(batches.current_epoch(), 1);
    resumed.extend(read(
        &mut shard.resume(&through_json(&batches.state())).unwrap(),
        3,
        usize::MAX,
    ));
    assert_eq!(resumed, unbroken);
    resumed
}

pub fn assert_disjoint_and_whole(shards: &[Shard]) {
    for epoch in 0..3 {
        let batches = shards.iter().flatten().filter(|(of, _)| *of == epoch);
        let mut seen: Vec<_> =
            batches.flat_map(|(_, batch)| batch).map(|sample| sample[0]).collect();
        seen.sort_unstable();
        assert_eq!(seen, (0..45).collect::<Vec<_>>());
    }
}

#[test]
fn two_ranks_resume_their_disjoint_shards() -> Result<()> {
    assert_disjoint_and_whole(&[0, 1].map(resumed_shard));
    let state = loader(1, 45, 4).batches()?.state();
    assert_fails(
        loader(1, 46, 4).seed(1).resume(&state),
        &["samples was 45 and is now 46", "seed was 0 and is now 1"],
    );
    Ok(())
}

/// Checkpoints store positions in these orders, so a change here breaks every one of them.
#[test]
fn the_orders_never_change() {
    let orders = [1, 2, 4, 5].map(|kind| first_epoch(&loader(kind, 12, 3)));
    assert_eq!(
        orders,
        [
            [0, 10, 11, 7, 9, 6, 2, 8, 4, 1, 5, 3],
            [6, 8, 10, 0, 2, 4, 1, 3, 5, 7, 9, 11],
            [2, 5, 1, 3, 6, 7, 8, 0, 10, 9, 4, 11],
            [7, 7, 4, 6, 6, 4, 3, 10, 1, 5, 11, 10]
        ]
    );
}

#[test]
fn shuffling_is_even_and_differs_between_epochs_and_seeds() -> Result<()> {
    let epochs = read(&mut loader(1, 5, 5).workers(0).batches()?, 6000, usize::MAX);
    let mut counts = std::collections::HashMap::<Vec<u32>, f64>::new();
    epochs.iter().for_each(|(_, batch)| {
        *counts.entry(batch.iter().map(|sample| sample[0]).collect()).or_default() += 1.
    });
    let chi_squared: f64 = counts.values().map(|count| (count - 50.).powi(2) / 50.).sum();
    assert!(
        counts.len() == 120 && chi_squared < 173.,
        "the 99.9% point for 119 degrees of freedom, against {chi_squared}"
    );
    assert_eq!(
        epochs
            .iter()
            .flat_map(|(_, batch)| batch)
            .map(|sample| sample[1])
            .collect::<BTreeSet<_>>()
            .len(),
        30_000
    );
    assert_ne!(first_epoch(&loader(1, 50, 5)), first_epoch(&loader(1, 50, 5).seed(1)));
    Ok(())
}

#[test]
fn weights_set_the_shares_of_the_draws() {
    let drawn = first_epoch(&loader(0, 9000, 100).weighted(&[0., 1., 3.].repeat(3000)));
    let shares =
        [0, 1, 2].map(|class| drawn.iter().filter(|&n| n % 3 == class).count() as f64 / 9000.);
    assert_close("shares", &shares, &[0., 0.25, 0.75], 0.02);
    assert_eq!(shares[0], 0.);
    assert_fails(loader(0, 2, 1).weighted(&[2., -1.]).batches(), &["not negative"]);
    assert_fails(loader(0, 2, 1).weighted(&[1.]).batches(), &["1 sampling weights for 2 samples"]);
}

#[test]
fn padding_comes_with_a_mask_and_bucketing_saves_most_of_it() -> Result<()> {
    let padded = Sequence::collate(vec![Sequence::new(vec![5], 9), Sequence::new(vec![6, 7], 9)])?;
    assert_eq!(
        (values(&padded.ids), values(&padded.mask), padded.tokens),
        (vec![5., 9., 6., 7.], vec![1., 0., 1., 1.], 3)
    );
    let lengths: Vec<_> = (0..1000).map(|n| 1 + n * 37 % 100).collect();
    let texts = DataLoader::new(
        lengths.iter().map(|&len| Sequence::new(vec![1; len], 0)).collect::<InMemory<_>>(),
        8,
    );
    let padding = |loader: DataLoader<candle_lightning::data::Padded>| -> usize {
        loader
            .batches()
            .unwrap()
            .epoch()
            .map(Result::unwrap)
            .map(|batch| batch.ids.elem_count() - batch.tokens)
            .sum()
    };
    assert!(10 * padding(texts.clone().bucket_by_length(&lengths)) < padding(texts.shuffle(true)));
    Ok(())
}

#[test]
fn datasets_map_split_and_join() -> Result<()> {
    let all = |dataset: &dyn Dataset<Item = u32>| {
        (0..dataset.len())
            .map(|i| dataset.get(i, &mut nn::Rng::new(0)).unwrap())
            .collect::<Vec<_>>()
    };
    let tens = Arc::new((0..10u32).collect::<InMemory<_>>().map(|n| Ok(10 * n)));
    assert_eq!(all(&tens.clone().subset([3, 1])?.concat(InMemory::from(vec![7]))), [30, 10, 7]);
    let (rest, held_out) = tens.clone().split(0.3, 0)?;
    assert_eq!((rest.len(), held_out.len()), (7, 3));
    assert_eq!(
        all(&rest.concat(held_out)).into_iter().collect::<BTreeSet<_>>(),
        all(&tens).into_iter().collect()
    );
    assert_fails(tens.subset([10]), &["index 10", "10 samples"]);
    Ok(())
}

#[test]
fn tuples_and_users_own_types_collate() -> Result<()> {
    #[derive(Clone)]
    struct Word(&'static str);
    struct Sentence(String, usize);
    impl Batch for Sentence {
        fn size(&self) -> usize {
            self.1
        }
    }
    impl Collate for Word {
        type Batch = Sentence;
        fn collate(words: Vec<Self>) -> Result<Sentence> {
            Ok(Sentence(words.iter().map(|word| word.0).collect(), words.len()))
        }
    }
    let samples = InMemory::from(vec![
        (Word("a"), 1u8, vec![0.5f32, 1.]),
        (Word("b"), 2, vec![2., 3.]),
        (Word("c"), 3, vec![0.]),
    ]);
    let batch = DataLoader::new(samples.clone(), 2).batches()?.epoch().next().unwrap()?;
    assert_eq!(
        (batch.size(), batch.0.0.as_str(), values(&batch.1), batch.2.dims()),
        (2, "ab", vec![1., 2.], &[2, 2][..])
    );
    assert_fails(
        DataLoader::new(samples, 3).batches()?.epoch().next().unwrap(),
        &["shapes [2] and [1]", "sample 0"],
    );
    Ok(())
}

#[test]
fn a_failing_or_panicking_worker_names_its_sample() {
    let failing = |n: u32| if n == 13 { Err(Error::other("unlucky")) } else { Ok(n) };
    let panicking = |n: u32| if n == 13 { panic!("unlucky") } else { Ok(n) };
    for trouble in [failing, panicking] {
        let indexed =
            DataLoader::new((0..40).collect::<InMemory<_>>().map(trouble), 4).shuffle(true);
        let read = DataLoader::from_stream(Stream::new(move || Ok((0..40).map(trouble))), 4);
        let mapped = DataLoader::from_stream(Stream::new(|| Ok((0..40).map(Ok))).map(trouble), 4);
        for loader in [indexed, read, mapped] {
            for (workers, mode) in
                [(0, Mode::Sync), (3, Mode::Sync), (3, Mode::Async), (3, Mode::Rebatched)]
            {
                let loader = loader.clone().workers(workers).mode(mode);
                let results: Vec<_> = loader.batches().unwrap().epoch().collect();
                assert_fails(results.into_iter().last().unwrap(), &["sample 13", "unlucky"]);
                let floats = loader.map_batch(|batch| Ok(batch.to_dtype(DType::F32)?));
                on_every_strategy(4, |strategy| {
                    drop(assert_fails(script().fit(strategy(quiet()), &floats), &["sample 13"]))
                });
            }
        }
    }
}

#[test]
fn workers_start_once_with_their_own_seeds() -> Result<()> {
    let starts = |seed| {
        let (sender, receiver) = std::sync::mpsc::channel();
        let init = move |worker, rng: &mut nn::Rng| {
            sender.send((worker, rng.next_u32())).map_err(Error::other)
        };
        read(
            &mut loader(0, 9, 2).workers(3).seed(seed).worker_init(init).batches().unwrap(),
            4,
            usize::MAX,
        );
        // The channel closes when the loader and all its threads are gone.
        let mut starts: Vec<_> = receiver.into_iter().collect();
        starts.sort_unstable();
        starts
    };
    assert_eq!(starts(0).iter().map(|start| start.0).collect::<Vec<_>>(), [0, 1, 2]);
    assert_eq!(starts(0), starts(0));
    assert_eq!(
        [starts(0), starts(1)].concat().iter().map(|start| start.1).collect::<BTreeSet<_>>().len(),
        6
    );
    let broken = loader(0, 9, 2).worker_init(|_, _| Err(Error::other("no database")));
    assert_fails(broken.batches()?.epoch().next().unwrap(), &["worker 0", "no database"]);
    Ok(())
}

#[test]
fn prefetch_is_bounded_and_sync_has_none() -> Result<()> {
    for (mode, ahead) in [(Mode::Sync, 0), (Mode::Async, 3), (Mode::Rebatched, 3)] {
        let loaded = Arc::new(AtomicUsize::new(0));
        let counter = loaded.clone();
        let counted = (0..1000u32)
            .collect::<InMemory<_>>()
            .map(move |_| Ok(counter.fetch_add(1, Ordering::SeqCst) as u32));
        let mut batches =
            DataLoader::new(counted, 2).workers(2).mode(mode).prefetch(3).batches()?;
        assert_eq!(batches.epoch().take(5).count(), 5);
        while loaded.load(Ordering::SeqCst) < 2 * (5 + ahead.min(1)) {
            std::thread::yield_now();
        }
        std::thread::sleep(Duration::from_millis(20));
        assert!(loaded.load(Ordering::SeqCst) <= 2 * (5 + ahead), "{mode:?}");
    }
    Ok(())
}
