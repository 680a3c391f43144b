//! One system call that a tracee is stopped in, and what can be done about it.

use std::rc::Rc;

use rustix::io::{Errno, Result};
use rustix::thread::CapabilitySet;

use super::Tracer;
use super::credentials::Credentials;
use super::inject::Script;
use super::tasks::Task;
use crate::sys::ptrace::Tracee;

const PAGE: u64 = 4096;

pub struct Call<'a> {
    pub tracer: &'a mut Tracer,
    pub tracee: Tracee,
    pub args: [u64; 6],
    /// Those that the call is judged by.
    pub credentials: Rc<Credentials>,
}

/// An error in its place is the call's error.
pub enum Action {
    /// The kernel's answer is right.
    Allow,
    /// This is the answer.
    Return(i64),
    /// The kernel does the call. If that succeeds, there is more to do.
    Then(AtExit),
    Inject(Script),
}

pub type Outcome = Result<Action>;

type Work = Box<dyn FnOnce(&mut Call, i64) -> Outcome>;

pub struct AtExit {
    /// Gets the call's result.
    pub work: Work,
    pub args: [u64; 6],
}

impl AtExit {
    pub fn new(work: impl FnOnce(&mut Call, i64) -> Outcome + 'static) -> Self {
        Self { work: Box::new(work), args: [0; 6] }
    }

    pub fn with(self, args: [u64; 6]) -> Self {
        Self { args, ..self }
    }
}

pub const ALLOW: Outcome = Ok(Action::Allow);
pub const DONE: Outcome = Ok(Action::Return(0));

pub fn then(work: impl FnOnce(&mut Call, i64) -> Outcome + 'static) -> Outcome {
    Ok(Action::Then(AtExit::new(work)))
}

/// As the kernel returns it.
pub fn result_of(result: Result<i64>) -> i64 {
    result.unwrap_or_else(|errno| (-errno.raw_os_error()).into())
}

/// `errno`, unless the call `is_allowed`.
pub fn require(is_allowed: bool, errno: Errno) -> Result<()> {
    if is_allowed { Ok(()) } else { Err(errno) }
}

impl<'a> Call<'a> {
    pub fn new(tracer: &'a mut Tracer, tracee: Tracee, args: [u64; 6]) -> Result<Self> {
        let credentials = Rc::clone(&tracer.tasks.get(tracee)?.credentials);
        Ok(Self { tracer, tracee, args, credentials })
    }

    pub fn task(&self) -> &Task {
        &self.tracer.tasks.all[&self.tracee]
    }

    pub fn task_mut(&mut self) -> Result<&mut Task> {
        self.tracer.tasks.get(self.tracee)
    }

    /// An argument that is an `int`.
    pub fn int(&self, index: usize) -> i32 {
        self.args[index] as i32
    }

    pub fn has(&self, capability: CapabilitySet) -> bool {
        self.credentials.has(capability)
    }

    /// Changes the thread's credentials, unless `change` fails.
    pub fn change_credentials(
        &mut self,
        change: impl FnOnce(&mut Credentials) -> Result<i64>,
    ) -> Outcome {
        let mut credentials = Credentials::clone(&self.credentials);
        let result = change(&mut credentials)?;
        self.task_mut()?.set_credentials(credentials);
        Ok(Action::Return(result))
    }

    pub fn read_bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        require(length == 0 || self.tracee.read(address, &mut bytes)? == length, Errno::FAULT)
            .map(|()| bytes)
    }

    pub fn read_words(&self, address: u64, count: usize) -> Result<Vec<u32>> {
        let bytes = self.read_bytes(address, 4 * count)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect())
    }

    pub fn read_longs(&self, address: u64, count: usize) -> Result<Vec<u64>> {
        let bytes = self.read_bytes(address, 8 * count)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect())
    }

    /// A path or a name, without its NUL.
    pub fn read_text(&self, address: u64) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < libc::PATH_MAX as usize {
            let (start, at) = (text.len(), address.wrapping_add(text.len() as u64));
            // The next page may be missing.
            text.resize(start + (PAGE - at % PAGE).min(256) as usize, 0);
            require(self.tracee.read(at, &mut text[start..])? > 0, Errno::FAULT)?;
            if let Some(length) = memchr::memchr(0, &text[start..]) {
                text.truncate(start + length);
                break;
            }
        }
        require(text.len() < libc::PATH_MAX as usize, Errno::NAMETOOLONG).map(|()| text)
    }

    pub fn write_words(&self, address: u64, words: &[u32]) -> Result<()> {
        self.tracee
            .write(address, &words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
    }

    /// Answers a call that fills a buffer, and that the kernel can answer too.
    pub fn fill(&self, address: u64, bytes: &[u8]) -> Outcome {
        if self.tracee.write(address, bytes).is_ok() {
            return DONE;
        }
        // The buffer may lie where the stack has yet to grow, which only the thread's own write brings about.
        let bytes = bytes.to_vec();
        then(move |call, _| call.tracee.write(address, &bytes).and(ALLOW))
    }
}
