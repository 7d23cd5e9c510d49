//! Parallel execution. The calling thread also runs jobs, small workloads stay on that thread, and a forked
//! child process creates a new pool.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::Result;

/// The workload, in values read, below which waking a thread (about 50 µs) costs more than it saves.
const MIN_WORKLOAD_PER_THREAD: usize = 1 << 20;
/// How long the calling thread polls for the other threads before it sleeps, and has to be woken.
const MAX_POLLING_TIME: Duration = Duration::from_micros(100);

static THREAD_COUNT: AtomicUsize = AtomicUsize::new(0);
/// The ID of the process that created the pool, and the pool. Pools are leaked: dropping one in a forked
/// child would signal threads that do not exist there.
static POOL: Mutex<Option<(u32, &'static ThreadPool)>> = Mutex::new(None);

/// Returns the maximum number of threads per call, including the calling thread.
pub fn thread_count() -> usize {
    if THREAD_COUNT.load(Relaxed) == 0 {
        set_thread_count(std::thread::available_parallelism().map_or(1, usize::from));
    }
    THREAD_COUNT.load(Relaxed)
}

/// Sets the maximum number of threads per call to `count`. Zero selects one per core.
pub fn set_thread_count(count: usize) {
    THREAD_COUNT.store(count, Relaxed);
}

/// Returns this process's pool with at least `worker_count` threads, or `None` if it is locked or cannot be
/// created.
fn get_pool(worker_count: usize) -> Option<&'static ThreadPool> {
    // Never block: after a fork, the lock may be held by a thread that no longer exists.
    let mut slot = POOL.try_lock().ok()?;
    let process_id = std::process::id();
    if !slot
        .is_some_and(|(owner_id, pool)| owner_id == process_id && pool.current_num_threads() >= worker_count)
    {
        let builder =
            ThreadPoolBuilder::new().num_threads(worker_count).thread_name(|i| format!("fedge-{i}"));
        *slot = Some((process_id, Box::leak(Box::new(builder.build().ok()?))));
    }
    slot.map(|(_, pool)| pool)
}

/// Runs `task` on each of `jobs` and returns the results in order, or the error of the first job that failed.
///
/// Each thread has its own `Scratch`. `workload` is the approximate number of values that all jobs read.
pub(crate) fn map_with<Job: Send, Scratch: Default, Output: Send>(
    workload: usize,
    jobs: Vec<Job>,
    task: impl Fn(&mut Scratch, Job) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    map_batched(workload, jobs, 1, |_| 1, task)
}

/// Like [`map_with`], for `jobs` that may be tiny. A thread takes consecutive jobs until their `get_size`
/// adds up to `batch_size`, so that it reads adjacent memory and seldom contends for the queue.
pub(crate) fn map_batched<Job: Send, Scratch: Default, Output: Send>(
    workload: usize,
    jobs: Vec<Job>,
    batch_size: usize,
    get_size: impl Fn(&Job) -> usize + Sync,
    task: impl Fn(&mut Scratch, Job) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    let mut results: Vec<_> = jobs.iter().map(|_| None).collect();
    let max_threads = jobs.len().min(1 + workload / MIN_WORKLOAD_PER_THREAD);
    let queue = Mutex::new(jobs.into_iter().zip(&mut results));
    let lock_queue = || queue.lock().expect("taking a job cannot panic");
    run_on_threads(max_threads, &|| {
        let (mut scratch, mut batch) = (Scratch::default(), Vec::new());
        loop {
            let (mut queue, mut size) = (lock_queue(), 0);
            while size < batch_size
                && let Some((job, result)) = queue.next()
            {
                size += get_size(&job);
                batch.push((job, result));
            }
            drop(queue);
            if batch.is_empty() {
                return;
            }
            if batch.drain(..).any(|(job, result)| result.insert(task(&mut scratch, job)).is_err()) {
                // Drain the queue, so that no thread starts another batch.
                lock_queue().by_ref().for_each(drop);
            }
        }
    });
    drop(queue);
    results.into_iter().flatten().collect()
}

/// Like [`map_with`], for a `task` that needs no scratch space.
pub(crate) fn map<Job: Send, Output: Send>(
    workload: usize,
    jobs: impl IntoIterator<Item = Job>,
    task: impl Fn(Job) -> Result<Output> + Sync,
) -> Result<Vec<Output>> {
    map_with(workload, jobs.into_iter().collect(), |(), job| task(job))
}

/// Runs `worker` on up to `max_threads` threads, including the calling one, and waits for all of them.
fn run_on_threads(max_threads: usize, worker: &(dyn Fn() + Sync)) {
    let worker_count = if max_threads > 1 { max_threads.min(thread_count()) - 1 } else { 0 };
    match (worker_count > 0).then(|| get_pool(thread_count().max(2) - 1)).flatten() {
        None => worker(),
        Some(pool) => {
            let finished_count = AtomicUsize::new(0);
            pool.in_place_scope(|scope| {
                for _ in 0..worker_count {
                    scope.spawn(|_| {
                        worker();
                        finished_count.fetch_add(1, Relaxed);
                    });
                }
                worker();
                let start = Instant::now();
                while finished_count.load(Relaxed) < worker_count && start.elapsed() < MAX_POLLING_TIME {
                    std::hint::spin_loop();
                }
            });
        }
    }
}
