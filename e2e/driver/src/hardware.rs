//! The control commands that describe a GPU.
//!
//! Layouts are those of the `ctrl*.h` headers, and each name is a command's without its prefix. The values are assumed:
//! they are the least with which NVIDIA's real libraries take the device for an A100. Any other command succeeds and
//! changes nothing.

use sim_driver::abi::*;
use sim_driver::{Gpu, Machine};

use crate::caller::{Buffer, Caller};

const SYSTEM_GET_BUILD_VERSION: u32 = 0x101;
const SYSTEM_GET_BUILD_VERSION_V2: u32 = 0x13e;
const GET_ID_INFO: u32 = 0x202;
const GET_DEVICE_IDS: u32 = 0x204;
const GET_PROBED_IDS: u32 = 0x214;
const GET_PCI_INFO: u32 = 0x21b;
const GET_UUID_INFO: u32 = 0x274;
const GET_ACTIVE_DEVICE_IDS: u32 = 0x288;
const GET_CLASSLIST: u32 = 0x80_0201;
const GET_NUM_SUBDEVICES: u32 = 0x80_0280;
const QUERY_SW_STATE_PERSISTENCE: u32 = 0x80_0288;
const GET_CLASSLIST_V2: u32 = 0x80_0292;
const GET_NAME_STRING: u32 = 0x2080_0110;
const GET_SHORT_NAME_STRING: u32 = 0x2080_0111;
const QUERY_COMPUTE_MODE_RULES: u32 = 0x2080_0131;
const GET_ID: u32 = 0x2080_0142;
const GET_GID_INFO: u32 = 0x2080_014a;
const GET_ENGINES_V2: u32 = 0x2080_0170;
const GR_GET_INFO: u32 = 0x2080_1201;
const GR_GET_GLOBAL_SM_ORDER: u32 = 0x2080_121b;
const GR_GET_INFO_V2: u32 = 0x2080_1228;
const GR_GET_GPC_MASK: u32 = 0x2080_122a;
const GR_GET_TPC_MASK: u32 = 0x2080_122b;
const MC_GET_ARCH_INFO: u32 = 0x2080_1701;
const BUS_GET_PCI_INFO: u32 = 0x2080_1801;
const CE_GET_ALL_CAPS: u32 = 0x2080_2a0a;

const VENDOR: u16 = 0x10de;
const DEVICE: u16 = 0x20b2;
const SUBSYSTEM: u16 = 0x1463;
const PCI_CLASS: u32 = 0x03_0200;
const REVISION: u32 = 0xa1;
/// The device's and the subsystem's, each with the vendor.
const PCI_IDS: [u32; 2] = [(DEVICE as u32) << 16 | VENDOR as u32, (SUBSYSTEM as u32) << 16 | VENDOR as u32];
pub const PCI_IDENTITY: [(&str, u32); 6] = [
    ("vendor", VENDOR as u32),
    ("device", DEVICE as u32),
    ("subsystem_vendor", VENDOR as u32),
    ("subsystem_device", SUBSYSTEM as u32),
    ("class", PCI_CLASS),
    ("revision", REVISION),
];
/// In a request for a UUID, the flag that asks for 16 bytes in place of text.
const BINARY: u32 = 2;

const CLASSES: [u32; 29] = [
    0x3e, 0x40, 0x70, 0x71, 0x79, 0x80, 0xde, 0x2080, 0x2081, 0x208f, 0x503b, 0x503c, 0x50a0, 0x83de, 0x9067, 0x90e6,
    0x90e7, 0x90f1, 0xa06c, 0xc361, 0xc365, 0xc369, 0xc461, 0xc56f, 0xc637, 0xc640, 0xc661, 0xc6b5, 0xc6c0,
];

/// GPU IDs differ from device instances, as on real machines.
pub fn gpu_id(instance: usize) -> u32 {
    0x100 * (instance as u32 + 1)
}

/// The start of the PCI configuration space.
pub fn pci_configuration() -> Vec<u8> {
    let mut space = Buffer(vec![0; 256]);
    space.set(0, &[PCI_IDS[0], 0, PCI_CLASS << 8 | REVISION]);
    space.set(0x2c, &[PCI_IDS[1]]);
    space.0
}

pub fn cards(machine: &Machine) -> [Card; 32] {
    let card = |instance: usize, gpu: &Gpu| Card {
        is_valid: 1,
        bus: gpu.pci_bus as u8,
        vendor: VENDOR,
        device: DEVICE,
        id: gpu_id(instance),
        minor: gpu.minor,
        ..Card::default()
    };
    std::array::from_fn(|instance| machine.gpus.get(instance).map(|gpu| card(instance, gpu)).unwrap_or_default())
}

/// `uuid` is that of the GPU that the object belongs to, if any.
pub fn describe(
    machine: &Machine,
    uuid: Option<&str>,
    caller: Caller,
    command: u32,
    params: &mut Buffer,
) -> Result<(), Status> {
    match machine.gpus.iter().position(|gpu| Some(&*gpu.uuid) == uuid) {
        Some(instance) => describe_gpu(&machine.gpus[instance], instance, caller, command, params),
        None => describe_machine(machine, caller, command, params),
    }
}

fn describe_machine(machine: &Machine, caller: Caller, command: u32, params: &mut Buffer) -> Result<(), Status> {
    let ids: Vec<u32> = (0..machine.gpus.len()).map(gpu_id).collect();
    // Most commands about one GPU start with its ID.
    let named = ids.iter().position(|id| *id == params.u32(0)).ok_or(INVALID_ARGUMENT);
    match command {
        SYSTEM_GET_BUILD_VERSION if params.u64(8) == 0 => params.set(0, &[64]),
        SYSTEM_GET_BUILD_VERSION => {
            let version = format!("{}\0", machine.driver_version);
            [8, 16, 24].into_iter().try_for_each(|at| caller.write(params.u64(at), version.as_bytes()))?;
        }
        SYSTEM_GET_BUILD_VERSION_V2 => params.set_text(0, &machine.driver_version),
        AttachedIds::CODE | GET_PROBED_IDS => {
            params.0.fill(0xff);
            params.set(0, &ids);
        }
        GET_DEVICE_IDS => params.set(0, &[(1 << ids.len()) - 1]),
        GET_ACTIVE_DEVICE_IDS => {
            params.set(0, &[ids.len() as u32]);
            params.set(4, &ids.iter().flat_map(|id| [*id, u32::MAX, u32::MAX]).collect::<Vec<_>>());
        }
        // Both have the device instance at 8, and end with the board, the GPU instance and the NUMA node.
        GET_ID_INFO | IdInfo::CODE => {
            params.set(8, &[named? as u32]);
            params.set(params.0.len() - 12, &[ids[named?], named? as u32, u32::MAX]);
        }
        GET_PCI_INFO => params.set(8, &[machine.gpus[named?].pci_bus]),
        UuidFromId::CODE => {
            let uuid = uuid_bytes(&machine.gpus[named?], params.u32(4));
            params.set_bytes(8, &uuid);
            params.set(264, &[uuid.len() as u32]);
        }
        GET_UUID_INFO => {
            let instance = machine.gpus.iter().position(|gpu| params.0.starts_with(&uuid_bytes(gpu, params.u32(256))));
            let instance = instance.ok_or(INVALID_ARGUMENT)?;
            params.set(260, &[ids[instance], instance as u32]);
        }
        _ => {}
    }
    Ok(())
}

fn describe_gpu(gpu: &Gpu, instance: usize, caller: Caller, command: u32, params: &mut Buffer) -> Result<(), Status> {
    match command {
        GET_CLASSLIST => {
            params.set(0, &[CLASSES.len() as u32]);
            if params.u64(8) != 0 {
                caller.write(params.u64(8), CLASSES.map(u32::to_le_bytes).as_flattened())?;
            }
        }
        GET_CLASSLIST_V2 => params.set(0, &[&[CLASSES.len() as u32][..], &CLASSES].concat()),
        GET_NUM_SUBDEVICES => params.set(0, &[1]),
        // Zero means on.
        QUERY_SW_STATE_PERSISTENCE => params.set(0, &[u32::from(!gpu.persistent)]),
        GET_NAME_STRING => params.set_text(4, &gpu.name),
        GET_SHORT_NAME_STRING => params.set_text(0, "GA100"),
        QUERY_COMPUTE_MODE_RULES => params.set(0, &[gpu.compute_mode]),
        GET_ID => params.set(0, &[gpu_id(instance)]),
        GET_GID_INFO => {
            let uuid = uuid_bytes(gpu, params.u32(4));
            params.set(8, &[uuid.len() as u32]);
            params.set_bytes(12, &uuid);
        }
        // One graphics engine and three copy engines.
        GET_ENGINES_V2 => params.set(0, &[4, 1, 9, 10, 11]),
        CE_GET_ALL_CAPS => {
            params.set_bytes(0, &[0x2b, 0, 0xea, 0, 0xea, 0]);
            // The mask of the engines present follows a table of 32 entries in r535, and of 64 later.
            params.set(if params.0.len() < 128 { 64 } else { 128 }, &[0b111]);
        }
        GR_GET_INFO => answer_list(caller, params, core_geometry)?,
        GR_GET_INFO_V2 => answer_inline_list(params, core_geometry)?,
        // One cluster of two TPCs, with two SMs each.
        GR_GET_GPC_MASK => params.set(16, &[0b1]),
        GR_GET_TPC_MASK => params.set(20, &[0b11]),
        GR_GET_GLOBAL_SM_ORDER => {
            // 512 entries, whose size differs by branch, and 24 bytes that start with the counts.
            let counts_at = params.0.len() - 24;
            for sm in 0..4 {
                params.set_bytes(sm * counts_at / 512 + 2, &[sm as u8 / 2, 0, sm as u8 % 2, 0, sm as u8 / 2, 0]);
            }
            params.set_bytes(counts_at, &[4, 0, 2, 0]);
        }
        MC_GET_ARCH_INFO => params.set(0, &[0x170, 0, REVISION]),
        BUS_GET_PCI_INFO => params.set(0, &PCI_IDS),
        _ => {}
    }
    Ok(())
}

fn uuid_bytes(gpu: &Gpu, flags: u32) -> Vec<u8> {
    if flags & BINARY == 0 { format!("{}\0", gpu.uuid).into() } else { binary_uuid(&gpu.uuid).into() }
}

/// `NV2080_CTRL_GR_INFO_INDEX_*`
fn core_geometry(index: u32) -> Option<u32> {
    Some(match index {
        // `SM_VERSION`
        0xc => 0x802,
        // `MAX_WARPS_PER_SM`, `MAX_SUBCONTEXT_COUNT`
        0xd | 0x2c => 64,
        // `MAX_THREADS_PER_WARP`
        0xe => 32,
        // `LITTER_NUM_GPCS`, `LITTER_NUM_TPC_PER_GPC`
        0x14 | 0x17 => 8,
        // `SHADER_PIPE_SUB_COUNT`, `LITTER_NUM_SM_PER_TPC`
        0x9 | 0x20 => 2,
        _ => 1,
    })
}

/// `NV2080_CTRL_FB_INFO_INDEX_*`, other than the amounts of memory.
pub fn memory_geometry(index: u32) -> Option<u32> {
    match index {
        // `PARTITION_COUNT`, `FBP_COUNT`
        0x4 | 0x19 => Some(10),
        // `BUS_WIDTH`
        0xb => Some(5120),
        // `L2CACHE_SIZE`
        0x1b => Some(40 << 20),
        // `LTC_COUNT`, `LTS_COUNT`
        0x22 => Some(20),
        0x23 => Some(80),
        _ => None,
    }
}

/// For parameters that hold a count, and at 8 the address of that many pairs of index and value.
pub fn answer_list(caller: Caller, params: &Buffer, value: impl Fn(u32) -> Option<u32>) -> Result<(), Status> {
    let count = params.u32(0) as usize;
    caller.edit(params.u64(8), 8 * count, |list| answer_pairs(list, 0, count, value))
}

/// For parameters that hold a count, and then the pairs.
pub fn answer_inline_list(params: &mut Buffer, value: impl Fn(u32) -> Option<u32>) -> Result<(), Status> {
    answer_pairs(params, 4, params.u32(0) as usize, value)
}

fn answer_pairs(
    list: &mut Buffer,
    start: usize,
    count: usize,
    value: impl Fn(u32) -> Option<u32>,
) -> Result<(), Status> {
    if start + 8 * count > list.0.len() {
        return Err(INVALID_ARGUMENT);
    }
    for pair in (0..count).map(|index| start + 8 * index) {
        list.set(pair + 4, value(list.u32(pair)).as_slice());
    }
    Ok(())
}
