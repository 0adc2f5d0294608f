//! The example, whose clients check each token against the CPU.

#[path = "../../examples/serve/model.rs"]
mod model;
#[path = "../../examples/serve/server.rs"]
mod server;

gpu_testkit::on_both! {
    fn the_example_serves_two_models_with_one_capture_of_each_graph(rig) {
        rig.sim().into_iter().for_each(|sim| model::simulate(sim));
        let counts = server::serve_clients(rig.device())?;
        // Each of the 12 requests is offloaded three times, with 2, 3 and 5 blocks.
        assert_eq!(counts.blocks_offloaded, 120);
        assert!(counts.swaps > 0 && counts.steps >= 72, "{counts:?}");
        if let Some(sim) = rig.sim() {
            assert_eq!(sim.calls_to("capture_begin"), 2 * model::BATCH as u64);
        }
    }
}
