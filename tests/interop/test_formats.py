"""Python's own tools read what the programs write. PROGRAMS is the folder of the built programs."""

import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from safetensors import safe_open
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

PROGRAMS = Path(os.environ.get("PROGRAMS", "target/debug")).resolve()


class WandbServer(BaseHTTPRequestHandler):
    """Takes whatever `wandb sync` uploads."""

    requests = []

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        self.requests.append(request)
        project = {"name": "clothes", "entity": {"name": "team"}}
        bucket = {"id": "1", "name": request.get("variables", {}).get("name"), "project": project}
        data = {"upsertBucket": {"bucket": bucket}, "viewer": {"id": "1", "entity": "team"}}
        answer = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass


class Formats(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        """Trains for 60 updates, loses their checkpoint, and goes on from the 40th to the 250th."""
        cls.root = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.folder = cls.root / "lightning_logs/version_0"
        flags = "--model.channels=4 --data.batch_size=4 --checkpoint.every_n_steps=40 --trainer.limit_val_batches=1"
        flags += " --trainer.loggers+=wandb --trainer.loggers.2.project=clothes --trainer.loggers.2.name=trial"
        cls.train("fashion-mnist", f"{flags} --trainer.max_steps=60")
        cls.watcher = EventAccumulator(str(cls.folder)).Reload()
        (cls.folder / "checkpoints/epoch=0-step=60.ckpt").unlink()
        # As if it had been uploaded meanwhile.
        next(cls.folder.glob("wandb/*/*.wandb")).with_suffix(".wandb.synced").touch()
        cls.train("fashion-mnist", f"{flags} --resume=last")
        with open(cls.folder / "metrics.csv") as table:
            cls.losses = [float(row["train_loss"]) for row in csv.DictReader(table) if row["train_loss"]]

    @classmethod
    def train(cls, program, flags):
        command = [PROGRAMS / program, "--data.sample", *flags.split()]
        subprocess.run(command, cwd=cls.root, check=True, capture_output=True)

    def test_tensorboard_reads_each_step_once_and_the_hyperparameters(self):
        events = EventAccumulator(str(self.folder), purge_orphaned_data=False).Reload()
        self.assertEqual([event.step for event in events.Scalars("train_loss")], list(range(250)))
        for event, loss in zip(events.Scalars("train_loss"), self.losses, strict=True):
            self.assertAlmostEqual(event.value, loss, places=5)
        self.assertEqual([event.step for event in events.Scalars("val_acc")], [249])

        content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        hparams = HParamsPluginData.FromString(content).session_start_info.hparams
        self.assertEqual((hparams["model.arch"].string_value, hparams["optimizer.lr"].number_value), ("cnn", 0.01))

    def test_tensorboard_forgets_the_lost_steps_that_it_has_watched(self):
        events = self.watcher.Reload()
        self.assertEqual([event.step for event in events.Scalars("train_loss")], list(range(250)))

    def test_tensorboard_reads_pictures(self):
        self.train("gan", "--model.channels=2 --trainer.max_steps=1 --trainer.root_dir=gan")
        (grid,) = EventAccumulator(str(self.root / "gan/lightning_logs/version_0")).Reload().Images("generated")
        self.assertEqual((grid.width, grid.height, grid.encoded_image_string[:4]), (238, 238, b"\x89PNG"))

    def test_safetensors_opens_a_checkpoint(self):
        with safe_open(self.folder / "checkpoints/epoch=0-step=250.ckpt", "numpy") as file:
            self.assertEqual(file.get_tensor("state_dict/conv1.weight").shape, (4, 1, 3, 3))
            self.assertEqual(file.get_tensor("optimizers/0/fc2.bias/exp_avg").shape, (10,))
            self.assertEqual(json.loads(file.metadata()["candle_lightning"])["progress"]["global_step"], 250)

    def test_wandb_syncs_the_offline_run(self):
        server = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), WandbServer))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.addCleanup(server.shutdown)
        environment = {
            "HOME": str(self.root),
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
        }
        command = [sys.executable, "-m", "wandb", "sync", *self.folder.glob("wandb/offline-run-*")]
        subprocess.run(command, cwd=self.root, env=environment, check=True, timeout=120)

        run = next(r["variables"] for r in WandbServer.requests if "upsertBucket" in r.get("query", ""))
        self.assertEqual((run["project"], run["displayName"]), ("clothes", "trial"))
        self.assertEqual(json.loads(run["config"])["optimizer.lr"], {"value": 0.01})
        files = [request.get("files", {}).get("wandb-history.jsonl", {}) for request in WandbServer.requests]
        rows = [json.loads(line) for file in files for line in file.get("content", [])]
        self.assertEqual([row["train_loss"] for row in rows if "train_loss" in row], self.losses)
        runtimes = [row["_runtime"] for row in rows]
        self.assertEqual(runtimes, sorted(runtimes))

        configs = [r["variables"].get("config") for r in WandbServer.requests if "upsertBucket" in r.get("query", "")]
        metrics = json.loads(next(filter(None, reversed(configs))))["_wandb"]["value"]["m"]
        # The keys are protobuf's numbers: 1 is a name, 2 a pattern, and 5 the place of the step's metric, from 1.
        charted = next(metric for metric in metrics if metric.get("1") == "train_loss" or metric.get("2") == "*")
        self.assertEqual(metrics[charted["5"] - 1]["1"], "trainer/global_step")
