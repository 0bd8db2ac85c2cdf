//! Turns the calling thread, and whatever it starts, into a container as the node sets one up.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gpu_alloc::client::Ioctl;
use sim_driver::{Call, Machine, SOCKET_NAME};
use vramshare_interposer::LIBRARY;
use vramshare_interposer::layout::{self, Bounds, LEDGER, LIBRARY_PATH, LIMIT, ROOT, encode_limit};

pub const MIB: u64 = 1 << 20;
/// In the container, where any user may run them.
pub const PROGRAMS: &str = "/dev/programs";
pub const DRIVER_ROOT: &str = "/dev/driver";
/// What the container sees as `/etc/ld.so.preload`.
const PRELOAD_FILE: &str = "/dev/layers/etc/ld.so.preload";

/// A file beside this package's program in the build directory.
pub fn built(name: &str) -> PathBuf {
    let path = Path::new(env!("CARGO_BIN_EXE_gpu-alloc")).with_file_name(name);
    assert!(path.exists(), "{} is missing; use `make test` or `make bench`", path.display());
    path
}

/// Waits until no other test runs, and keeps it so until this one's thread ends.
///
/// The tests share one table of descriptors, so another's child would keep a closed file open until its `exec`.
pub fn take_turn() {
    static RUNNING: Mutex<()> = Mutex::new(());
    thread_local!(static TURN: MutexGuard<'static, ()> = RUNNING.lock().unwrap_or_else(PoisonError::into_inner));
    TURN.with(|_| ());
}

pub struct Container {
    /// UUIDs, by device instance.
    pub gpus: Vec<String>,
    driver: Child,
}

impl Container {
    /// Eight GPUs, of which the first is limited.
    pub fn with_limit(bytes: u64) -> Self {
        Self::on("h100x8", bytes)
    }

    /// A profile of the simulated driver, whose first GPU is limited.
    pub fn on(profile: &str, bytes: u64) -> Self {
        take_turn();
        let libraries = match std::env::var_os("VRAMSHARE_TOOLS").filter(|_| profile.starts_with("real-")) {
            Some(tools) => Path::new(&tools).join(profile).join("lib"),
            None => built("libsim_cuda.so").with_file_name(""),
        };
        let open = |name| (Path::new(PROGRAMS).join(name), File::open(built(name)).unwrap());
        let programs = ["sim-driver", "gpu-alloc"].map(open);
        enter_private_mounts();
        fs::create_dir(PROGRAMS).unwrap();
        for (path, source) in &programs {
            // A copy could still be open for writing in the child of another test, and so refuse to run.
            let copied = Command::new("sh")
                .args(["-c", "cat >$0 && chmod 755 $0"])
                .arg(path)
                .stdin(source.try_clone().unwrap())
                .status();
            assert!(copied.unwrap().success());
        }

        let mut serve = Command::new(&programs[0].0);
        let driver = die_with_thread(&mut serve).args(["serve", profile, DRIVER_ROOT]).arg(libraries).spawn().unwrap();
        let socket = Path::new(DRIVER_ROOT).join(SOCKET_NAME);
        let mut connection = eventually(|| sim_driver::Client::connect(&socket).ok());
        let Machine { gpus, .. } = connection.call(&Call::Inspect).unwrap();
        for node in gpus.iter().map(|gpu| gpu.minor.to_string()).chain(["ctl".into(), "-uvm".into()]) {
            symlink(format!("{DRIVER_ROOT}/dev/nvidia{node}"), format!("/dev/nvidia{node}")).unwrap();
        }
        sim_driver::attach(&socket).unwrap();

        let container = Self { gpus: gpus.into_iter().map(|gpu| gpu.uuid).collect(), driver };
        container.add_share(0, bytes);
        container
    }

    pub fn add_share(&self, gpu: usize, bytes: u64) {
        let files = [
            (self.file(gpu, LIMIT), &encode_limit(bytes)[..], 0o444),
            (self.file(gpu, LEDGER), &[0; layout::LEDGER_BYTES], 0o666),
            (self.second_file(gpu, LEDGER), &vec![0; layout::EXPORTS_BYTES], 0o666),
        ];
        for (path, content, mode) in files {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, content).unwrap();
            fs::set_permissions(&path, Permissions::from_mode(mode)).unwrap();
        }
    }

    pub fn move_limit(&self, bytes: u64) {
        File::options().write(true).open(self.file(0, LIMIT)).unwrap().write_all_at(&encode_limit(bytes), 0).unwrap();
    }

    /// For programs that start later.
    pub fn set_bounds(&self, request: u64, limit: u64) {
        fs::write(self.second_file(0, LIMIT), Bounds { request, limit }.encode().as_flattened()).unwrap();
    }

    /// The bounds beside the limit, or the exports beside the ledger.
    pub fn second_file(&self, gpu: usize, kind: &str) -> PathBuf {
        let suffix = if kind == LIMIT { layout::BOUNDS_SUFFIX } else { layout::EXPORTS_SUFFIX };
        format!("{}{suffix}", self.file(gpu, kind).display()).into()
    }

    pub fn stop_preloading(&self) {
        fs::write(PRELOAD_FILE, "").unwrap();
    }

    pub fn file(&self, gpu: usize, kind: &str) -> PathBuf {
        Path::new(ROOT).join(&self.gpus[gpu]).join(kind)
    }

    /// Loads a copy of the library, with accounts of its own, into this process.
    pub fn load_library(&self) -> Ioctl {
        // The dynamic linker takes two files of one name for the same.
        let path = format!("{LIBRARY_PATH}.{}", self.driver.id());
        fs::write(&path, LIBRARY).unwrap();
        // SAFETY: the library runs nothing on loading, and its `ioctl` has this type.
        unsafe {
            let library = libc::dlopen(CString::new(path).unwrap().as_ptr(), libc::RTLD_NOW);
            assert!(!library.is_null());
            std::mem::transmute::<*mut libc::c_void, Ioctl>(libc::dlsym(library, c"ioctl".as_ptr()))
        }
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.driver.kill().unwrap();
        self.driver.wait().unwrap();
    }
}

/// Gives the thread a `/dev`, a [`ROOT`] and an `/etc/ld.so.preload` that nothing else on the machine sees.
fn enter_private_mounts() {
    // SAFETY: the call takes no pointer.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNS) }, 0, "a mount namespace needs root");
    mount("", "/", libc::MS_REC | libc::MS_PRIVATE, "");
    enter_writable_root();
    mount("tmpfs", "/dev", 0, "mode=755");
    // SAFETY: the path is a C string.
    assert_eq!(unsafe { libc::mknod(c"/dev/null".as_ptr(), libc::S_IFCHR, libc::makedev(1, 3)) }, 0);
    fs::set_permissions("/dev/null", Permissions::from_mode(0o666)).unwrap();
    for directory in ["/dev/layers/etc", ROOT] {
        fs::create_dir_all(directory).unwrap();
    }
    fs::write(PRELOAD_FILE, LIBRARY_PATH).unwrap();
    mount("overlay", "/etc", libc::MS_RDONLY, "lowerdir=/dev/layers/etc:/etc");
    mount("tmpfs", ROOT, 0, "mode=755");
    fs::write(LIBRARY_PATH, LIBRARY).unwrap();
}

/// A tmpfs that shows the machine's top directories again, so that [`ROOT`] is not made on the machine.
fn enter_writable_root() {
    let (staging, working_directory) = (Path::new("/dev"), std::env::current_dir().unwrap());
    mount("tmpfs", "/dev", 0, "mode=755");
    fs::create_dir("/dev/dev").unwrap();
    for entry in fs::read_dir("/").unwrap().map(Result::unwrap).filter(|entry| entry.path() != staging) {
        let twin = staging.join(entry.file_name());
        if let Ok(target) = fs::read_link(entry.path()) {
            symlink(target, twin).unwrap();
        } else if entry.path().is_dir() {
            fs::create_dir(&twin).unwrap();
            mount(entry.path().to_str().unwrap(), twin.to_str().unwrap(), libc::MS_BIND | libc::MS_REC, "");
        }
    }
    std::os::unix::fs::chroot(staging).unwrap();
    std::env::set_current_dir(working_directory).unwrap();
}

pub fn mount(kind: &str, target: &str, flags: libc::c_ulong, options: &str) {
    let [kind, path, options] = [kind, target, options].map(|text| CString::new(text).unwrap());
    // SAFETY: the arguments are C strings.
    let result = unsafe { libc::mount(kind.as_ptr(), path.as_ptr(), kind.as_ptr(), flags, options.as_ptr().cast()) };
    assert_eq!(result, 0, "cannot mount {target}: {}", std::io::Error::last_os_error());
}

/// Leaves nothing running, however the test ends.
pub fn die_with_thread(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            Ok(())
        })
    }
}

pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain");
        std::thread::sleep(Duration::from_millis(2));
    }
}
