//! The kernel's commands for rules, from the headers in `<rdma/>`.

pub const RDMA_VERBS_IOCTL: u32 = 0xc018_1b01;
pub const RDMA_DRIVER_MLX5: u32 = 1;
pub const RDMA_DRIVER_MLX4: u32 = 2;
pub const UVERBS_OBJECT_DEVICE: u16 = 0;
pub const UVERBS_METHOD_INVOKE_WRITE: u16 = 0;
pub const UVERBS_ATTR_CORE_IN: u16 = 0;
pub const UVERBS_ATTR_CORE_OUT: u16 = 1;
pub const UVERBS_ATTR_WRITE_CMD: u16 = 2;
pub const UVERBS_ATTR_F_MANDATORY: u16 = 1;
pub const IB_USER_VERBS_CMD_FLAG_EXTENDED: u32 = 1 << 31;
pub const IB_USER_VERBS_EX_CMD_CREATE_FLOW: u32 = 50;
pub const IB_USER_VERBS_EX_CMD_DESTROY_FLOW: u32 = 51;

#[repr(C)]
#[derive(Default)]
pub struct CommandHeader {
    pub length: u16,
    pub object_id: u16,
    pub method_id: u16,
    pub num_attrs: u16,
    pub reserved1: u64,
    pub driver_id: u32,
    pub reserved2: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Attribute {
    pub attr_id: u16,
    pub len: u16,
    pub flags: u16,
    _reserved: u16,
    /// An input of up to eight bytes, or else an address.
    pub data: u64,
}

impl Attribute {
    pub fn new(attr_id: u16, len: usize, data: u64) -> Self {
        Self {
            attr_id,
            len: len as u16,
            flags: UVERBS_ATTR_F_MANDATORY,
            _reserved: 0,
            data,
        }
    }
}

/// From `r#type` on, the fields are those of its `flow_attr`. `size` counts only the specs.
#[repr(C)]
#[derive(Default)]
pub struct CreateFlowCommand {
    pub comp_mask: u32,
    pub qp_handle: u32,
    pub r#type: u32,
    pub size: u16,
    pub priority: u16,
    pub num_of_specs: u8,
    pub reserved: [u8; 2],
    pub port: u8,
    pub flags: u32,
}
