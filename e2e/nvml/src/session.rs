//! The state between `nvmlInit` and `nvmlShutdown`.

use std::sync::{Arc, Mutex};

use serde::de::DeserializeOwned;
use sim_driver::{Call, Client, Code, Machine};

struct Session {
    references: u32,
    /// As it was at the first `nvmlInit`: NVML does not notice GPUs that come later.
    machine: Arc<Machine>,
    /// One connection per call in flight, so that a call that hangs holds up no other.
    idle: Vec<Client>,
}

static SESSION: Mutex<Option<Session>> = Mutex::new(None);

pub fn open() -> Result<(), Code> {
    let mut client = connect()?;
    let machine = Arc::new(client.call(&Call::Open)?);
    let mut session = SESSION.lock().unwrap();
    session.get_or_insert_with(|| Session { references: 0, machine, idle: vec![client] }).references += 1;
    Ok(())
}

pub fn close() -> Result<(), Code> {
    let mut session = SESSION.lock().unwrap();
    session.as_mut().ok_or(Code::Uninitialized)?.references -= 1;
    session.take_if(|session| session.references == 0);
    Ok(())
}

pub fn machine() -> Result<Arc<Machine>, Code> {
    with(|session| session.machine.clone())
}

pub fn call<T: DeserializeOwned>(call: &Call) -> Result<T, Code> {
    let mut client = with(|session| session.idle.pop())?.map_or_else(connect, Ok)?;
    let answer = client.call(call);
    with(|session| session.idle.push(client))?;
    answer
}

pub fn connect() -> Result<Client, Code> {
    Client::open().map_err(|_| Code::DriverNotLoaded)
}

fn with<T>(action: impl FnOnce(&mut Session) -> T) -> Result<T, Code> {
    SESSION.lock().unwrap().as_mut().map(action).ok_or(Code::Uninitialized)
}
