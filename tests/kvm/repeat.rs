//! `--repeat`, and the search for the fewest faults.

use crate::support::assert_has;
use crate::support::node::node;
use crate::support::relay::tables;
use crate::support::system::Project;

#[test]
fn planted_races_pass_plain_runs_and_chaos_finds_each_with_a_command_that_fails_again() {
    for (role, mode, complaint) in
        [("eager 10", "both", "before TX_DONE"), ("polling 10", "simple", "without its doorbell")]
    {
        let project = Project::new(&tables(role, &format!("mode = '{mode}'")));
        let plain = project.run(&["--repeat", "100", "--timeout", "100"]);
        assert_has(&plain.assert_status(0).stderr, "tandem: 100 of 100 runs passed in ");
        assert_eq!(
            (plain.text().matches("[b] PASS\n").count(), &plain.result["runs"]),
            (100, &100.into())
        );

        let found = project.run(&["--chaos", "--repeat", "1000", "--timeout", "100"]);
        assert_eq!(found.assert_status(3).text().matches(complaint).count(), 1);
        assert_has(&found.stderr, &format!("struck, with seed {}\n", found.result["seed"]));
        // One fault is enough, but a trial of a race can pass by luck.
        assert_has(&found.stderr, "tandem: it fails with ");
        let replay = Project::replay(&found);
        let fails = |_: &u32| {
            let again = project.run_again(&replay);
            again.status == Some(3) && again.text().contains(complaint)
        };
        assert!((0..10).filter(fails).count() >= 9, "{replay}");
    }
}

#[test]
fn a_failure_that_needs_no_fault_is_said_to_be_one() {
    let tables = node("a", "await:1 exit:1", "") + &node("b", "send:1", "");
    let project = Project::new(&format!("{tables}[link.bus]\nguests = ['a', 'b']"));
    let finished = project.run(&["--fault", "stall,chance=1,time=1ms"]);
    assert_has(&finished.assert_status(3).stderr, "it fails without any fault too");
    assert!(!finished.result["replay"].as_str().unwrap().contains("--fault"));
}

#[test]
fn a_system_with_an_outside_process_boots_anew_and_stops_at_its_first_failure() {
    let script = "echo >>runs; echo run $(wc -l <runs); sleep 1000";
    let process = format!(
        "[process.count]\ncommand = ['sh', '-c', '{script}']\nexpect = 'run'\nfail_on = 'run 4'"
    );
    let project = Project::new(&(node("a", "say:up", "expect = 'up'") + &process));
    let finished = project.run(&["--repeat", "9"]);
    assert_has(&finished.stderr, "each run boots anew, since process count runs outside Tandem");
    assert_has(&finished.assert_ended(122, "unexpected").stderr, "run 4 of 9 did not pass");
    assert_eq!(finished.text().matches("[count] run").count(), 4);
    assert_eq!(finished.result["runs"], 4);
}

#[test]
fn a_series_ends_at_a_signal_and_takes_no_count_of_zero() {
    let project = Project::new(&node("a", "say:up off", ""));
    let mut series = project.start(&["--repeat", "1000000"]);
    series.stderr.until("1 of 1000000 runs passed");
    series.signal(nix::sys::signal::Signal::SIGINT);
    series.finish().assert_status(130);
    assert_has(&project.run(&["--repeat", "0"]).assert_status(2).stderr, "a count from 1");
}
