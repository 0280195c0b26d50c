"""The part of XLA's hlo.proto and xla_data.proto that hlow uses. Other fields are skipped when read."""

from __future__ import annotations

from hlow.readers.proto.messages import Messages

TUPLE, OPAQUE, BUFFER = 13, 14, 34
PADDING_SAME = 2
UNBOUNDED = -(2**63)

# Element type: (its number in PrimitiveType, the number of its field in LiteralProto)
ELEMENT_TYPES = {
    "pred": (1, 2),
    "s2": (26, 26),
    "s4": (21, 21),
    "s8": (2, 15),
    "s16": (3, 17),
    "s32": (4, 4),
    "s64": (5, 5),
    "u2": (27, 27),
    "u4": (22, 22),
    "u8": (6, 3),
    "u16": (7, 16),
    "u32": (8, 6),
    "u64": (9, 7),
    "f4e2m1fn": (32, 32),
    "f6e2m3fn": (36, 36),
    "f6e3m2fn": (35, 35),
    "f8e3m4": (29, 29),
    "f8e4m3": (28, 28),
    "f8e4m3fn": (20, 20),
    "f8e4m3fnuz": (25, 25),
    "f8e4m3b11fnuz": (23, 23),
    "f8e5m2": (19, 19),
    "f8e5m2fnuz": (24, 24),
    "f8e8m0fnu": (33, 33),
    "bf16": (16, 13),
    "f16": (10, 11),
    "f32": (11, 8),
    "f64": (12, 9),
    "c64": (15, 12),
    "c128": (18, 18),
    "token": (17, None),
}
# The elements of these are varints. All others are packed at a fixed width, so we declare them as bytes:
# that is faster, and keeps NaN payloads.
VARINTS = {"s32": "int32", "s64": "int64", "u32": "uint32", "u64": "uint64"}

# Enumerations are plain numbers. Fields stand in the order of the tuples in `hlo.attributes` they mirror.
_MESSAGES = {
    "Hlo": "hlo_module=1:Module",
    "Module": """name=1:string entry_computation_name=2:string computations=3:*Computation
        host_program_shape=4:ProgramShape entry_computation_id=6 input_output_alias=8:Aliases
        device_assignment=15:DeviceAssignment stack_frame_index=17:StackFrames buffer_donor=18:Donors
        payloads=22:*bytes""",
    "Computation": "name=1:string instructions=2:*Instruction program_shape=4:ProgramShape id=5 root_id=6",
    "Instruction": """name=1:string opcode=2:string shape=3:Shape metadata=7:Metadata literal=8:Literal
        parameter_number=9 fusion_kind=11:string tuple_index=13 dimensions=14:* window=15:Window
        convolution_dimension_numbers=16:ConvDims slice_dimensions=17:*Slice exponent_bits=18:int32
        mantissa_bits=19:int32 dynamic_slice_sizes=20:* padding_config=21:PaddingConfig
        outfeed_config=22:bytes distribution=23 epsilon=24:float feature_index=25 channel_id=26
        infeed_config=27:bytes custom_call_target=28:string outfeed_shape=29:Shape
        dot_dimension_numbers=30:DotDims fft_type=31 fft_length=32:* gather_dimension_numbers=33:GatherDims
        gather_slice_sizes=34:* id=35 operand_ids=36:* control_predecessor_ids=37:*
        called_computation_ids=38:* sharding=40:Sharding
        backend_config=43:bytes is_host_transfer=47:bool
        scatter_dimension_numbers=48:ScatterDims replica_groups=49:*Group feature_group_count=50
        precision_config=51:Precision source_target_pairs=52:*Pair constrain_layout=56:bool
        operand_shapes_with_layout=57:*Shape batch_group_count=58 triangular_solve_options=59:Solve
        is_stable=60:bool cholesky_options=62:Cholesky comparison_direction=63:string
        custom_call_has_side_effect=65:bool delta=66 indices_are_sorted=67:bool unique_indices=69:bool
        rng_algorithm=70 use_global_device_ids=71:bool comparison_type=72:string
        output_operand_aliasing=74:*OperandAlias padding_type=75 custom_call_api_version=77 k=81
        largest=85:bool collective_device_list=87:DeviceList ragged_dot_dimension_numbers=90:RaggedDims
        iota_collective_device_list=92:IotaGroups mesh_axes_replica_group_list=93:bytes is_reverse=94:bool
        num_carries=95 is_associative=96 backend_config_payload=99:Payload comparison_order=102:string
        result_accuracy=91:Accuracy""",
    "Accuracy": "tolerance=2:Tolerance",
    "Tolerance": "ulps=3",
    "Shape": """element_type=2 dimensions=3:* tuple_shapes=4:*Shape layout=5:Layout
        is_dynamic_dimension=6:*bool""",
    "Layout": "minor_to_major=1:* tiles=6:*Tile",
    "Tile": "dimensions=1:*",
    "ProgramShape": "parameters=1:*Shape result=2:Shape parameter_names=3:*string",
    "Literal": "shape=1:Shape tuple_literals=10:*Literal "
    + " ".join(
        f"{name}s={number}:{'*' + VARINTS[name] if name in VARINTS else 'bytes'}"
        for name, (_, number) in ELEMENT_TYPES.items()
        if number
    ),
    "Metadata": "op_name=2:string op_type=1:string source_file=3:string source_line=4 stack_frame_id=15",
    "StackFrames": "file_names=1:*string file_locations=3:*FileLocation stack_frames=4:*StackFrame",
    "FileLocation": "file_name_id=1 line=3",
    "StackFrame": "file_location_id=1",
    "Payload": "value=1:bytes id=2",
    "Aliases": "entries=1:*Alias",
    "Alias": "output_shape_index=1:* parameter_number=2 parameter_shape_index=3:* kind=4",
    "OperandAlias": "output_shape_index=1:* operand_index=2 operand_shape_index=3:*",
    "Donors": "entries=1:*Donor",
    "Donor": "parameter_number=1 parameter_shape_index=2:*",
    "Slice": "start=1 limit=2 stride=3",
    "PaddingConfig": "dimensions=1:*Padding",
    "Padding": "edge_padding_low=1 edge_padding_high=2 interior_padding=3",
    "Window": "dimensions=1:*WindowDim",
    "WindowDim": """size=1 stride=2 padding_low=3 padding_high=4 base_dilation=6 window_dilation=5
        window_reversal=7:bool""",
    "ConvDims": """input_batch_dimension=7 input_feature_dimension=8 input_spatial_dimensions=11:*
        kernel_input_feature_dimension=3 kernel_output_feature_dimension=4 kernel_spatial_dimensions=6:*
        output_batch_dimension=9 output_feature_dimension=10 output_spatial_dimensions=12:*""",
    "DotDims": """lhs_contracting_dimensions=1:* rhs_contracting_dimensions=2:* lhs_batch_dimensions=3:*
        rhs_batch_dimensions=4:*""",
    "RaggedDims": "dot_dimension_numbers=1:DotDims lhs_ragged_dimensions=2:* rhs_group_dimensions=3:*",
    "GatherDims": """offset_dims=1:* collapsed_slice_dims=2:* start_index_map=3:* index_vector_dim=4
        operand_batching_dims=5:* start_indices_batching_dims=6:*""",
    "ScatterDims": """update_window_dims=1:* inserted_window_dims=2:* scatter_dims_to_operand_dims=3:*
        index_vector_dim=4 input_batching_dims=5:* scatter_indices_batching_dims=6:*""",
    "Precision": "operand_precision=1:* algorithm=2",
    "Solve": "left_side=1:bool lower=2:bool unit_diagonal=3:bool transpose_a=4",
    "Cholesky": "lower=1:bool",
    "DeviceAssignment": "replica_count=1 computation_count=2 computation_devices=3:*Group",
    "DeviceList": "replica_groups=1:*Group iota_replica_group_list=2:IotaGroups",
    "IotaGroups": """num_replica_groups=1 num_devices_per_group=2 iota_reshape_dims=3:*
        iota_transpose_perm=4:*""",
    "Sharding": """tile_assignment_dimensions=3:* tile_assignment_devices=4:* iota_reshape_dims=9:*
        iota_transpose_perm=10:*""",
    "Group": "replica_ids=1:*",
    "Pair": "source=1 target=2",
}

message_class = Messages(_MESSAGES).__getitem__
