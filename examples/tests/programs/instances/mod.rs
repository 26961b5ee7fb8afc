//! Jobs of several processes, under a real `mpirun`.

mod shards;

use std::fs;
use std::process::Command;

use crate::interruptions::{send, wait_until};
use crate::language::{LANGUAGE, PLAIN_SGD};
use crate::post_training::{GRPO, with_prompts};
use crate::support::*;

/// Four micro batches to an update, with a last one that leaves some ranks without a batch.
const RECIPE: &str = "--data.sample --model.channels=4 --model.dropout=0.2 --data.augment --data.batch_size=3 \
    --trainer.limit_train_batches=41 --trainer.limit_val_batches=7 --optimizer.type=sgd --optimizer.lr=0.02 \
    --optimizer.momentum=0.9 --export=weights --summary=summary";
const OPTIONS: &str = "--allow-run-as-root --oversubscribe --bind-to none";

fn mpirun(folder: &Folder, ranks: usize, program: &str, arguments: &str) -> Running {
    let mut command = folder.command("mpirun", &format!("{OPTIONS} -n {ranks}"));
    Running::start(command.arg(program).args(arguments.split_whitespace()))
}

#[track_caller]
fn assert_same_weights(found: &Folder, expected: &Folder) {
    let start = Folder::new();
    start.run(&format!("{RECIPE} --trainer.max_steps=0"), 0, &[]);
    let drift = found.drift(expected, &start);
    assert!(drift < 1e-3, "drifted by {drift}");
}

fn train(ranks: usize, arguments: &str) -> Folder {
    let folder = Folder::new();
    let output =
        mpirun(&folder, ranks, FASHION_MNIST, &format!("{RECIPE} {arguments}")).expect(0, &[]);
    assert!(
        output.matches("Logs:").count() == 1 && !folder.path("lightning_logs/version_1").exists(),
        "only the first rank writes"
    );
    folder
}

#[test]
fn any_split_into_instances_gives_the_same_weights_and_metrics() {
    let parallel =
        |replicas| format!("--strategy.type=data_parallel --strategy.replicas={replicas}");
    let pipelined = |replicas| {
        format!(
            "--strategy.replicas={replicas} --strategy.ipus_per_replica=2 --strategy.gradient_accumulation=3"
        )
    };
    let sharded = "--strategy.shard_optimizer_state --strategy.min_shard_elements=1";
    let cases = [
        (
            parallel(4),
            vec![
                (2, parallel(2)),
                (4, parallel(1)),
                (2, format!("{} {sharded} --trainer.accelerator=generic", parallel(2))),
            ],
        ),
        (
            pipelined(4),
            vec![(2, format!("{} {sharded} --strategy.share_parameters=false", pipelined(2)))],
        ),
    ];
    for (alone, layouts) in cases {
        let expected = train(1, &alone);
        for (ranks, layout) in layouts {
            let found = train(ranks, &layout);
            assert_same_weights(&found, &expected);
            for name in ["train_loss", "val_loss", "val_acc"] {
                let [found, expected] = [&found, &expected]
                    .map(|folder| folder.json("summary")["metrics"][name].as_f64().unwrap());
                assert!(
                    (found - expected).abs() < 1e-4,
                    "{name} is {found} and not {expected} with {layout}"
                );
            }
        }
    }
}

#[test]
fn a_stopped_job_resumes_bit_for_bit_without_a_shared_disk_and_also_as_one_process() {
    let layout = "--strategy.replicas=2 --strategy.shard_optimizer_state --strategy.min_shard_elements=64 --resume=last";
    let (unbroken, stopped) =
        (train(2, layout), train(2, &format!("{layout} --trainer.max_steps=4")));
    let alone = Folder::new();
    fs::copy(stopped.checkpoints().last().unwrap(), alone.path("copy.ckpt")).unwrap();
    alone.run(&format!("{RECIPE} --resume=copy.ckpt"), 0, &["step 4"]);
    assert_same_weights(&alone, &unbroken);

    let (elsewhere, arguments) = (Folder::new(), format!("{RECIPE} {layout}"));
    let mut command = stopped.command("mpirun", OPTIONS);
    command.args(["-n", "1", FASHION_MNIST]).args(arguments.split_whitespace());
    command
        .args([":", "-n", "1", "--wdir"])
        .arg(elsewhere.path(""))
        .arg(FASHION_MNIST)
        .args(arguments.split_whitespace());
    Running::start(&mut command).expect(0, &["step 4"]);
    assert!(stopped.state() == unbroken.state());
    assert_eq!(stopped.column("train_loss"), unbroken.column("train_loss"));
    assert_eq!(fs::read_dir(elsewhere.path("")).unwrap().count(), 0);
}

/// The process of each rank.
#[test]
fn a_rollout_moves_to_other_processes_by_a_checkpoint() {
    let train = |legs: &[(usize, usize)]| {
        let folder = with_prompts();
        for (ranks, steps) in legs {
            let arguments = format!(
                "{GRPO} {PLAIN_SGD} --model.grpo.num_iterations=2 --model.beta=0.1 --data.reward.pattern=[a-e]+ --resume=last \
                 --strategy.type=data_parallel --strategy.replicas=1 --strategy.gradient_accumulation={} \
                 --trainer.max_steps={steps} --trainer.threads=1 --export=tuned",
                2 / ranks
            );
            mpirun(&folder, *ranks, LANGUAGE, &arguments).expect(0, &[]);
        }
        fs::copy(folder.path("tuned/model.safetensors"), folder.path("weights")).unwrap();
        folder
    };
    let drift = train(&[(2, 1), (1, 3), (2, 4)]).drift(&train(&[(1, 4)]), &train(&[(1, 0)]));
    assert!(drift < 1e-3, "drifted by {drift}");
}

fn ranks_of(job: &Running) -> Vec<u32> {
    let children = Command::new("pgrep").args(["-P", &job.id().to_string()]).output().unwrap();
    String::from_utf8(children.stdout).unwrap().lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn a_dead_or_stalled_rank_ends_the_job_and_leaves_a_checkpoint() {
    let killed: &[_] = &["rank 1 with PID", "signal 9"];
    for (signal, causes) in [("KILL", killed), ("STOP", &["rank 1 has not answered"])] {
        let folder = Folder::new();
        let arguments =
            format!("{RECIPE} --resume=last --trainer.max_epochs=-1 --trainer.instance_timeout=3s");
        let job = mpirun(&folder, 2, FASHION_MNIST, &arguments);
        wait_until(|| !folder.checkpoints().is_empty());
        send(signal, ranks_of(&job)[1]);
        job.expect(if signal == "KILL" { 137 } else { 1 }, causes);
        let further =
            format!("{arguments} --trainer.max_steps={}", folder.newest().global_step() + 1);
        mpirun(&folder, 2, FASHION_MNIST, &further).expect(0, &["Resuming"]);
    }
}

/// `mpirun` passes a signal on a second after it gets it, so each leg ends where its clock says.
#[test]
fn five_preemptions_of_mpirun_change_nothing() {
    let (preempted, arguments) = (
        Folder::new(),
        format!(
            "{RECIPE} --strategy.replicas=2 --resume=last --trainer.max_epochs=-1 --checkpoint.every_n_epochs=0 --checkpoint.every_n_steps=25"
        ),
    );
    for signal in ["TERM", "INT", "TERM", "TERM", "TERM"] {
        let (before, job) =
            (preempted.checkpoints(), mpirun(&preempted, 2, FASHION_MNIST, &arguments));
        wait_until(|| preempted.checkpoints() != before);
        send(signal, job.id());
        assert_ne!(job.status(), Some(0));
    }
    let (unbroken, to_the_end) = (
        Folder::new(),
        format!("{arguments} --trainer.max_steps={}", preempted.newest().global_step() + 2),
    );
    for folder in [&preempted, &unbroken] {
        mpirun(folder, 2, FASHION_MNIST, &to_the_end).expect(0, &[]);
    }
    assert!(preempted.state() == unbroken.state());
    assert_eq!(preempted.column("train_loss"), unbroken.column("train_loss"));
}

#[test]
fn ranks_that_differ_or_fail_end_the_job_with_the_cause() {
    let cases = [
        ("--model.channels=5", 2, "model.channels is 4 on rank 0 but 5 on rank 1"),
        ("--data.sample=false --data.dir=nowhere", 1, "error on rank 1: \"nowhere\""),
        ("--no.such=key", 2, "unknown key"),
    ];
    for (second, status, cause) in cases {
        let folder = Folder::new();
        let mut command = folder.command("mpirun", OPTIONS);
        command.args(["-n", "1", FASHION_MNIST]).args(RECIPE.split_whitespace());
        command
            .args([":", "-n", "1", FASHION_MNIST])
            .args(RECIPE.split_whitespace())
            .args(second.split_whitespace());
        Running::start(&mut command).expect(status, &[cause]);
    }
    mpirun(&Folder::new(), 2, FASHION_MNIST, &format!("{RECIPE} --strategy.type=single_device"))
        .expect(2, &["runs in one process"]);
}

#[test]
fn ranks_that_are_bound_to_too_few_cores_get_a_hint() {
    let folder = Folder::new();
    let binding = "--allow-run-as-root --oversubscribe --bind-to hwthread:overload-allowed -n 2";
    let mut command = folder.command("mpirun", binding);
    command.args([
        FASHION_MNIST,
        "--data.sample",
        "--strategy.replicas=4",
        "--trainer.max_steps=1",
    ]);
    Running::start(&mut command).expect(0, &["--bind-to none"]);
}

#[test]
fn the_benchmark_divides_its_data_among_the_ranks() {
    let arguments = "--dataset mnist --synthetic-data host --split test --pipeline-num-parallel 1";
    let output = mpirun(&Folder::new(), 3, env!("CARGO_BIN_EXE_dataset-benchmark"), arguments)
        .expect(0, &["416 batches"]);
    assert_eq!(output.matches("Throughput =").count(), 1);
}

/// Two hosts, joined by a virtual cable.
struct Namespaces([String; 2]);

impl Namespaces {
    fn new() -> Option<Self> {
        let ip = |arguments: String| {
            Command::new("ip")
                .args(arguments.split(' '))
                .output()
                .ok()
                .filter(|output| output.status.success())
        };
        let hosts =
            Self([1, 2].map(|host| format!("candle-lightning-{}-{host}", std::process::id())));
        hosts.0.iter().try_for_each(|host| ip(format!("netns add {host}")).map(drop))?;
        ip(format!(
            "link add cable netns {} type veth peer name cable netns {}",
            hosts.0[0], hosts.0[1]
        ))?;
        for (host, number) in hosts.0.iter().zip(1..) {
            let steps = [
                format!("addr add 10.77.0.{number}/24 dev cable"),
                "link set cable up".into(),
                "link set lo up".into(),
            ];
            steps.iter().try_for_each(|step| ip(format!("-n {host} {step}")).map(drop))?;
        }
        Some(hosts)
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        self.0
            .iter()
            .for_each(|host| drop(Command::new("ip").args(["netns", "delete", host]).output()));
    }
}

#[test]
fn a_job_runs_across_two_network_namespaces_over_tcp() {
    let Some(hosts) = Namespaces::new() else {
        // Written directly, since a test that passes shows nothing that it has printed.
        return std::io::Write::write_all(
            &mut std::io::stderr(),
            b"skipped: cannot make network namespaces, which takes `ip` and root\n",
        )
        .unwrap();
    };
    let folder = Folder::new();
    // It stands in for ssh. The second host gets a name of its own, or MPI would take it for the first.
    let agent = format!(
        "shift\nexec ip netns exec {} unshare --uts sh -c \"hostname second; $*\"",
        hosts.0[1]
    );
    fs::write(folder.path("agent"), format!("#!/bin/sh\n{agent}\n")).unwrap();
    fs::set_permissions(folder.path("agent"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    let mut command = folder.command("ip", &format!("netns exec {} mpirun {OPTIONS} --host 10.77.0.1,10.77.0.2 --mca pml ob1 --mca btl tcp,self", hosts.0[0]));
    command
        .args(["--mca", "plm_rsh_agent"])
        .arg(folder.path("agent"))
        .arg(FASHION_MNIST)
        .args(RECIPE.split_whitespace())
        .arg("--strategy.replicas=2");
    Running::start(&mut command).expect(0, &[]);
    assert_same_weights(&folder, &train(1, ""));
}
