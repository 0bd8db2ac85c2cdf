//! A running `gpu-alloc --serve`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};

use crate::container::{Container, DRIVER_ROOT, PROGRAMS, die_with_thread};

pub const GRANTED: &str = "granted";
pub const REFUSED: &str = "out of memory";

/// With an empty environment, so that only `/etc/ld.so.preload` can bring in the library.
pub fn gpu_alloc() -> Command {
    let mut command = Command::new(format!("{PROGRAMS}/gpu-alloc"));
    die_with_thread(&mut command).env_clear();
    command
}

/// What a program allocates through.
#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    None,
    /// The real libcuda of this profile.
    Cuda(&'static str),
}

impl Library {
    pub fn container(self, limit: u64) -> Container {
        match self {
            Self::None => Container::with_limit(limit),
            Self::Cuda(profile) => Container::on(profile, limit),
        }
    }

    pub fn command(self) -> Command {
        let mut command = gpu_alloc();
        if self != Self::None {
            command.arg("--cuda").env("LD_LIBRARY_PATH", format!("{DRIVER_ROOT}/usr/lib64"));
        }
        command
    }

    pub fn start(self) -> Program {
        Program::from(&mut self.command())
    }

    pub fn holding(self, size: &str) -> Program {
        let mut program = self.start();
        assert_eq!(program.ask(&format!("alloc {size}")), GRANTED);
        program
    }
}

pub struct Program {
    pub child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Program {
    pub fn start() -> Self {
        Self::from(&mut gpu_alloc())
    }

    pub fn from(command: &mut Command) -> Self {
        command.arg("--serve").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self { input: child.stdin.take().unwrap(), output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn holding(size: &str) -> Self {
        Library::None.holding(size)
    }

    pub fn tell(&mut self, lines: &str) {
        self.input.write_all(format!("{lines}\n").as_bytes()).unwrap();
    }

    pub fn listen(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.listen()
    }

    /// Plays lines of the form `command -> answer`.
    #[track_caller]
    pub fn expect(&mut self, script: &str) {
        for (number, line) in script.lines().enumerate() {
            let (command, answer) = line.trim().split_once(" -> ").unwrap();
            assert_eq!(self.ask(command), answer, "line {}: {command}", number + 1);
        }
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Ends the program and returns what it wrote to stderr.
    pub fn complaints(mut self) -> String {
        self.kill();
        let mut text = String::new();
        self.child.stderr.take().unwrap().read_to_string(&mut text).unwrap();
        text
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.kill();
    }
}
