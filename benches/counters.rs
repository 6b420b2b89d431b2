//! The table beside governor's keyed limiter. Both hash an address with rapidhash, read a clock that costs one
//! load, and charge a request that passes. Callers come in random order.

mod common;

use common::*;
use governor::clock::FakeRelativeClock;
use rand::prelude::*;
use std::hint::black_box;
use std::net::IpAddr;
use std::num::NonZeroU32;
use tidegate::address::Address;
use tidegate::clock::{Clock, HOUR, VirtualClock};
use tidegate::counter::{Algorithm, Counters, KeyHasher, LimitId, Rate, Secret};

const CHARGES: usize = 3_000_000;
const ROUNDS: usize = 5;

/// Nanoseconds for each charge on each thread.
fn time(order: &[IpAddr], threads: usize, charge: impl Fn(&IpAddr) -> bool + Sync) -> f64 {
    let run = |thread: usize| {
        let ((before, after), mut all_passed) = (order.split_at(thread * CHARGES / 2), true);
        for part in [after, before] {
            for caller in part {
                all_passed &= charge(black_box(caller));
            }
        }
        all_passed
    };
    seconds(|| assert!(support::at_once(threads, run).iter().all(|&passed| passed))) * 1e9
        / CHARGES as f64
}

fn main() {
    if !is_wanted("counters") {
        return;
    }
    heading(&[
        "Callers",
        "Threads",
        "governor, ns",
        "fixed, ns",
        "smooth, ns",
        "Ratio to the slower",
    ]);
    let mut ratios = Vec::new();
    for (callers, threads) in [1, 10_000, 1_000_000]
        .into_iter()
        .flat_map(|callers| [(callers, 1), (callers, 2)])
    {
        let mut random = StdRng::seed_from_u64(1);
        let order: Vec<IpAddr> = (0..CHARGES)
            .map(|_| address(random.random_range(0..callers)).into())
            .collect();
        let theirs = governor::RateLimiter::dashmap_with_clock_and_hasher(
            governor::Quota::per_hour(NonZeroU32::MAX),
            FakeRelativeClock::default(),
            rapidhash::fast::RandomState::default(),
        );
        let ours = [Algorithm::Fixed, Algorithm::Smooth].map(|algorithm| {
            let (counters, clock, hasher) = (
                Counters::new(1_000_000, Secret::random()).unwrap(),
                VirtualClock::default(),
                KeyHasher::new(LimitId(rand::random())),
            );
            let quota = counters
                .quota(LimitId(1), Rate::new(algorithm, u32::MAX.into(), HOUR))
                .unwrap();
            move |caller: &IpAddr| {
                counters
                    .charge(
                        hasher.key_of(&Address::from(*caller).octets()),
                        black_box(&quota),
                        1,
                        clock.now(),
                    )
                    .is_ok()
            }
        });
        let round = |_| {
            [
                time(&order, threads, |caller| theirs.check_key(caller).is_ok()),
                time(&order, threads, &ours[0]),
                time(&order, threads, &ours[1]),
            ]
        };
        let rounds: Vec<_> = (0..=ROUNDS).map(round).skip(1).collect();
        let [governor, fixed, smooth] =
            [0, 1, 2].map(|index| median(rounds.iter().map(|round| round[index]).collect()));
        let ratio = *ratios.push_mut(governor / fixed.max(smooth));
        println!(
            "| {callers} | {threads} | {governor:.1} | {fixed:.1} | {smooth:.1} | {ratio:.2} |"
        );
    }
    println!("\nGeometric mean: {:.2}", geometric_mean(&ratios));
}
