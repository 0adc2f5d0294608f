//! `gpurt replay --plot`.

use std::fs;

use crate::{Folder, LOG};

#[test]
fn each_allocator_gets_a_panel_and_the_name_stays_text() {
    let folder = Folder::new().with("<b>&.csv", LOG);
    folder.gpurt("replay <b>&.csv --allocator buffered,direct --plot out.svg").exits(0);
    let svg = fs::read_to_string(folder.0.path().join("out.svg")).unwrap();
    assert!(svg.contains(">&lt;b&gt;&amp;.csv: 5 events"), "{svg}");
    assert!(svg.contains("holds 160.00 MiB, 1.667 × peak live"), "{svg}");

    // On a scale of 160 MiB, live goes 32, 64, 32, 0, 96, and the cache holds 32, 64, 64, 64, 160.
    let live = "V144.0H80.0V108.0H160.0V144.0H240.0V180.0H320.0V72.0H400.0";
    let cached = "V144.0H80.0V108.0H160.0V108.0H240.0V108.0H320.0V0.0H400.0";
    assert!(svg.contains(cached), "{svg}");
    assert!(svg.split("<g ").skip(1).all(|panel| panel.contains(live)), "{svg}");
}

#[test]
fn a_plot_that_cannot_be_written_fails_after_the_table() {
    let run = Folder::new().gpurt("replay job.csv --plot absent/out.svg").exits(1);
    assert!(run.err.contains("cannot write absent/out.svg"), "{}", run.err);
    assert!(run.out.contains("peak held"), "{}", run.out);
}
