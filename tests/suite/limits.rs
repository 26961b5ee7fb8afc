//! When a run validates and when it ends.

use std::time::Duration;

use candle_lightning::TrainerBuilder;
use candle_lightning::prelude::*;
use candle_lightning::trainer::{Every, Limit};

use crate::support::*;

/// The steps at which a run of ten batches an epoch validates.
fn validations(builder: TrainerBuilder) -> Vec<usize> {
    let (spy, steps) = Spy::at("on_validation_end", |run| run.global_step());
    script()
        .fit(builder.num_sanity_val_steps(0).callback(spy), &(numbers(0..10, 1), numbers([0], 1)))
        .unwrap();
    steps.take()
}

/// Unlike Lightning's, each run also closes with a validation.
#[test]
fn validation_keeps_its_interval() {
    on_every_strategy(1, |strategy| {
        let two_epochs = || strategy(quiet()).max_epochs(2);
        let every_fourth = || two_epochs().val_check_interval(Every::Steps(4));
        assert_eq!(validations(every_fourth()), [4, 8, 14, 18, 20]);
        assert_eq!(validations(every_fourth().check_val_every_n_epoch(None)), [4, 8, 12, 16, 20]);
        assert_eq!(
            validations(two_epochs().val_check_interval(Every::Fraction(0.55))),
            [5, 10, 15, 20]
        );
        assert_eq!(
            validations(two_epochs().max_epochs(5).check_val_every_n_epoch(Some(2))),
            [20, 40, 50]
        );
        assert_eq!(validations(two_epochs().max_steps(13)), [10, 13]);
        assert_eq!(
            validations(
                two_epochs().max_steps(3).val_check_interval(Every::Time(Duration::from_nanos(1)))
            ),
            [1, 2, 3]
        );
        assert_eq!(validations(two_epochs().limit_val_batches(Limit::Batches(0))), [0; 0]);
    });
}

/// Lightning counts batches, and so validates in the middle of a window.
#[test]
fn the_interval_counts_updates() {
    on_every_strategy(2, |strategy| {
        assert_eq!(validations(strategy(quiet()).val_check_interval(Every::Steps(3))), [3, 5])
    });
    let too_long = quiet().val_check_interval(Every::Steps(11));
    assert_fails(
        script().fit(too_long, &(numbers(0..10, 1), numbers([0], 1))),
        &["11", "10 updates", "check_val_every_n_epoch"],
    );
}

#[test]
fn batch_limits_take_counts_and_shares() -> Result<()> {
    let data = (numbers(0..10, 1).shuffle(true), numbers(0..10, 1));
    let run = |builder| {
        script()
            .fit(builder, &data)
            .map(|fitted| (fitted.report.global_step, fitted.report.metrics.get("val_loss")))
    };
    assert_eq!(
        run(quiet().limit_train_batches(Limit::Batches(1)).limit_val_batches(Limit::Fraction(1.)))?,
        (1, Some(4.5))
    );
    assert_eq!(
        run(quiet()
            .limit_train_batches(Limit::Fraction(0.39))
            .limit_val_batches(Limit::Batches(3)))?,
        (3, Some(1.))
    );
    assert_eq!(run(quiet().limit_train_batches(Limit::Batches(0)))?, (0, None));
    assert_fails(
        run(quiet().limit_train_batches(Limit::Fraction(0.05))),
        &["limit_train_batches", "leaves none"],
    );

    let overfitted =
        script().fit(quiet().max_epochs(2).overfit_batches(Limit::Batches(3)), &data)?;
    assert_eq!((overfitted.model.weight(), overfitted.report.metrics["val_loss"]), (-6., 1.));
    Ok(())
}

#[test]
fn a_trial_is_short_and_writes_nothing() {
    on_every_strategy(2, |strategy| {
        let root = temp_dir();
        let report = script()
            .fit(
                strategy(writing_to(root.path())).max_epochs(9).fast_dev_run(2),
                &(numbers(1..99, 1), numbers(0..9, 1)),
            )
            .unwrap()
            .report;
        assert_eq!(
            (report.global_step, report.metrics["val_loss"], file_names(root.path()).len()),
            (2, 0.5, 0)
        );
    });
}

/// In Lightning they postpone the deadline too.
#[test]
fn minimums_postpone_a_request_to_stop_but_not_a_deadline() {
    on_every_strategy(1, |strategy| {
        let steps = |builder: TrainerBuilder| {
            script()
                .fit(strategy(builder).max_epochs(1_000_000), &numbers(0..4, 1))
                .unwrap()
                .report
                .global_step
        };
        let asking = || quiet().callback(Spy::at("on_train_batch_end", Run::request_stop).0);
        assert_eq!([asking(), asking().min_steps(6), asking().min_epochs(2)].map(steps), [1, 6, 8]);
        assert_eq!(steps(quiet().min_epochs(2).max_time(Duration::ZERO)), 0);
        let slow =
            Spy::at("on_train_batch_end", |_| std::thread::sleep(Duration::from_millis(60))).0;
        assert!(
            steps(quiet().min_epochs(2).max_time(Duration::from_millis(50)).callback(slow)) <= 1
        );
    });
}
