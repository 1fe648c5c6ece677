"""A job in Visionrig's Runner with the default hooks, for the cost of that loop alone."""

import framework as vr
from benchmarks.comparison.jobs import DEVICE, from_arguments


def main() -> None:
    job, args = from_arguments()
    cfg = vr.get_cfg()
    cfg.merge_from_list(["OUTPUT_DIR", str(args.output), "SOLVER.MAX_EPOCHS", 1, "SOLVER.PRECISION", args.precision])
    model = job.model.to(DEVICE)
    optimizer = job.make_optimizer(model.parameters())
    runner = vr.Runner(model, vr.train_step, cfg, DEVICE, optimizer, vr.make_lr_scheduler(cfg, optimizer))
    for hook in vr.build_hooks(cfg):
        runner.register_hook(hook, hook.priority)
    job.announce()
    runner.run(job.batches, job.images)


if __name__ == "__main__":
    main()
